"""What a model does with each tensor. Only those that it multiplies by are worth a layout."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from repack.formats.container.records import Record
from repack.formats.container.versions import written_format
from repack.formats.gguf.header import Header

EMBEDDING = "token_embd.weight"
STACK = "a stack of matrices"
LOOKED_UP = "a table that rows are looked up in"

# Names tell what a model does with a tensor. These are the ones whose operation in llama.cpp (src/llama-arch.cpp,
# and the projectors of tools/mtmd) is not a matrix product, each followed by the usual ones of PyTorch's models.
_OTHER_USES = {
    LOOKED_UP: re.compile(
        r"(^|\.)(\w*token_embd|token_types|\w*position_embd|pos_embd|\w*pos_embed\w*|\w*_pos_emb|class_embd|code_embd"
        r"|embd|out_embd|codebook|embed_tokens|\w*attn_rel_b|\w+_ape|ffn_gate_tid2eid|d2t|markov_w1|masked_embd_\w+"
        r"|selector_(pre|suc)\w+|pos_[hw]|img_pos|(value|mask|stream|ffn_exp)_embd|(slot|rank)_embedding)(\.|$)"
        r"|(^|\.)(shared|wte|wpe|embed|embed_in|embed_positions|embeddings?|embedding_table|relative_attention_bias"
        r"|(tok|token|token_type|word|class|position|positional|input|rel)_emb(ed|eddings?)?|rel_pos_[hw]"
        r"|relative_position_bias_table|lora_embedding_A)(\.weight)?$"
    ),
    "a convolution": re.compile(
        r"(^|\.)(\w*conv(\dd?)?(_[qkv])?|conv_dw|dw|patch_embd(_\d)?|posnet\.\d+\.attn_([qkv]|output))(\.\d+)?\.weight"
    ),
    "used element by element": re.compile(
        r"\.bias$|(^|\.)((?!ffn_norm_ada_)\w*norm\w*|ssm_[ad]|time_mix_(lerp_\w+|first|decay|[wav]0|k_[ka]|r_k)"
        r"|channel_mix_lerp_\w+|\w+_(conv|hc|hc_attn|hc_ffn)_base|hc_(attn|ffn)_(base|scale)|\w+_res_score"
        r"|pos_bias_[uv]|z_l_init|\w+_resid_(alpha|beta|scale)|\w*res_scale_(in|hs)|engram_gate|attn_pass_gate"
        r"|A_log|modulation|\w*scale_shift_table|(cls|mask|pad|register)_tokens?)(\.weight)?$"
    ),
}
# An adapter has two tensors for each that it changes. The first is used as that one is; the second is multiplied by.
_ADAPTER_FIRST = re.compile(r"(\.weight)?\.lora_(a|A|down)(\.default)?(\.weight)?$")
_ADAPTER_SECOND = re.compile(r"\.lora_(b|B|up|embedding_B)(\.default)?(\.weight)?$")
# Some models route among adapters of their own, whose names lack the ".weight" of an adapter file's.
_EXPERTS = re.compile(r"exps|expert|(?<!\.weight)\.lora_[ab]$")
# How llama.cpp names a model's layers and what surrounds them, and a projector's parts.
_LLAMA_CPP_NAME = re.compile(r"(^|\.)blk\.\d+\.|^(token_embd|output|v|a|mm|resampler|posnet|convnext)\.")
_TRUE_SHAPE_KEY = "comfy.gguf.orig_shape."  # and the tensor's name
# These embed or classify, so without an output.weight they have no head at all.
_NO_HEAD = re.compile(r"bert|-embed(ding)?$|t5encoder|clip|wavtokenizer")
_DIFFUSION = ("dream", "llada", "llada-moe", "rnd1")  # they generate without causal attention
_POOLING_TYPES = (1, 2, 3, 4)  # llama.cpp's mean, first token, last token and rank


class ModelFacts(NamedTuple):
    tied_head: bool  # the embedding is the output head as well
    architecture: str
    reshaped: frozenset[str] = frozenset()  # the tensors whose stored rows are not the model's


def _architecture(header: Header) -> str:
    return str(header.scalar("general.architecture"))


def _generates_text(header: Header) -> bool:
    architecture = _architecture(header)
    if _NO_HEAD.search(architecture):
        return False
    if header.scalar(f"{architecture}.pooling_type") in _POOLING_TYPES:  # a language model made into an embedder
        return False
    is_causal = header.scalar(f"{architecture}.attention.causal") is not False
    return is_causal or architecture in _DIFFUSION


def _is_reshaped(header: Header, tensor: Record) -> bool:
    """ComfyUI-GGUF gives a tensor rows of 256 weights, so that it can be quantised."""
    key = _TRUE_SHAPE_KEY + tensor.name
    if key not in header.entries:
        return False
    return header.entries[key].length != len(tensor.shape) or header.get(key) != list(tensor.shape)


def has_foreign_names(records: Sequence[Record]) -> bool:
    """Whether most tensors of several axes are named otherwise than in llama.cpp, so that their roles are guesses."""
    names = [record.name for record in records if len(record.shape) > 1]
    familiar = [name for name in names if _LLAMA_CPP_NAME.search(name)]
    return 2 * len(familiar) < len(names)


def is_reshaped_at_load(tensor: Record) -> bool:
    """llama.cpp gives it other axes than the file's, which planes cannot follow."""
    return tensor.name.endswith(".attn_output_a.weight")


def model_facts(header: Header, records: list[Record]) -> ModelFacts:
    has_own_head = any(record.name == "output.weight" for record in records)
    return ModelFacts(
        tied_head=_generates_text(header) and not has_own_head,
        architecture=_architecture(header),
        reshaped=frozenset(record.name for record in records if _is_reshaped(header, record)),
    )


def accessory(header: Header) -> str | None:
    """What the file is, if it goes with a model and is not one itself."""
    kind = header.scalar("general.type")
    if kind == "adapter":
        return "a LoRA adapter"
    return "a projector" if kind == "mmproj" or _architecture(header) == "clip" else None


def why_no_matrix(tensor: Record, model: ModelFacts) -> str | None:
    """Why no target gives the tensor a layout."""
    return why_only_bytes(tensor) or other_use(tensor, model)


def why_only_bytes(tensor: Record) -> str | None:
    """Why a container cannot hold the tensor in a layout."""
    rules = written_format()
    if len(tensor.shape) < 2:
        return "a vector"
    if tensor.type.name not in rules.matrix_types:
        return f"{tensor.type.name} has no layout"
    if len(tensor.shape) > 3:
        return f"it has {len(tensor.shape)} axes"
    if not tensor.type.has_whole_rows(tensor.shape):
        return "its rows are not whole blocks"
    if not tensor.weights:
        return "it is empty"
    if tensor.shape[-1] > rules.most_columns:
        return f"it has over {rules.most_columns:,} columns"
    return None


def other_use(tensor: Record, model: ModelFacts) -> str | None:
    """What the model does with a tensor of several axes, unless it multiplies by it."""
    if tensor.name in model.reshaped:
        return "reshaped by ComfyUI-GGUF, so its rows are not the model's"
    if tensor.name == EMBEDDING and model.tied_head:
        return None
    if _ADAPTER_SECOND.search(tensor.name):
        return None
    name = _ADAPTER_FIRST.sub(".weight", tensor.name)
    for use, names in _OTHER_USES.items():
        if names.search(name):
            return use
    return None


def is_routed(tensor: Record) -> bool:
    """Tell by its name whether a router picks among the tensor's matrices."""
    return bool(_EXPERTS.search(tensor.name))


def matrix_role(tensor: Record) -> str:
    """What a tensor that the model multiplies by is to it."""
    if tensor.dims.experts > 1:
        # Others hold a matrix for each attention head, say. They have a bank's layout, but no router picks among them.
        return "an expert bank" if is_routed(tensor) else STACK
    return "the tied output head" if tensor.name == EMBEDDING else "a matrix"
