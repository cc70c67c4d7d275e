"""How llama.cpp's graphs call each tensor of a model. Backends choose their kernels by all of this."""

from __future__ import annotations

import re

from repack.formats.container.records import Record
from repack.formats.geometry import Dims
from repack.formats.gguf.header import Header
from repack.kernels.ggml.calls import Form, LeastPrecision, TensorSpec
from repack.planning.roles import EMBEDDING, has_foreign_names, is_reshaped_at_load, is_routed, model_facts, other_use

_USUAL_PICKS = 8
_SECOND_PRODUCT = "down"  # in the name of the bank that takes the results of the others, a row for each pick
_LAYER = re.compile(r"blk\.\d+\.")

# A layer with one of these keeps a state for each sequence, so its activations have an axis for the sequences.
_RECURRENT = re.compile(r"\.(ssm_|shortconv|time_mix_)")
_LIGHTNING_ARCHITECTURE, _LIGHTNING_TENSOR = "minimax-01", "attn_qkv.weight"

# The graphs of src/models that ask for wider sums: the architectures, their tensors, and the precision.
_ACCUMULATORS = (
    (("glm4", "glm4moe", "jais2"), ("attn_output", "ffn_down", "ffn_down_shexp"), LeastPrecision.BF16),
    (("inkling2", "inkling2_loop"), ("output", "ffn_gate_inp"), LeastPrecision.F32),
    (("deepseek41",), ("ffn_gate_inp",), LeastPrecision.F32),
)
_SQRT_SOFTPLUS = 4  # the gating function whose router is summed in f32
_PRECISION_KEYS = "general.tensor_extra.name", "general.tensor_extra.prec_a4"  # which may have 4-bit activations
_USUAL_ROPE_COLUMNS = 64


def _layer_of(name: str) -> str | None:
    found = _LAYER.match(name)
    return found[0] if found else None


def _role_of(name: str) -> str:
    return name.removeprefix(_layer_of(name) or "").removesuffix(".weight")


class ModelCalls:
    def __init__(self, header: Header, records: list[Record]) -> None:
        self._header, self.facts = header, model_facts(header, records)
        self._is_lightning = self.facts.architecture == _LIGHTNING_ARCHITECTURE
        self._marker_of_layer = {_layer_of(one.name): one.name for one in records if self._marks_sequences(one.name)}
        self._wider_activations = self._names_without_four_bits()

    def _count(self, key: str) -> int | None:
        value = self._header.scalar(f"{self.facts.architecture}.{key}")
        return value if type(value) is int and value > 0 else None

    def _marks_sequences(self, name: str) -> bool:
        is_marker = name.endswith(_LIGHTNING_TENSOR) if self._is_lightning else _RECURRENT.search(name)
        return bool(is_marker and _layer_of(name))

    def _names_without_four_bits(self) -> set[str]:
        names, allowed = map(self._header.get, _PRECISION_KEYS)
        if not isinstance(names, list) or not isinstance(allowed, list):
            return set()
        return {name for name, is_allowed in zip(names, allowed, strict=False) if not is_allowed}

    def _accumulator(self, record: Record) -> LeastPrecision:
        role = _role_of(record.name)
        for architectures, roles, precision in _ACCUMULATORS:
            if self.facts.architecture in architectures and role in roles:
                return precision
        if role == "ffn_gate_inp" and self._count("expert_gating_func") == _SQRT_SOFTPLUS:
            return LeastPrecision.F32
        return LeastPrecision.BF16 if record.type.name == "nvfp4" else LeastPrecision.ANY

    @property
    def keys(self) -> list[str]:
        """The keys of the metadata that these calls may depend on."""
        entries, own = self._header.entries, f"{self.facts.architecture}."
        settings = [key for key in entries if key.startswith(own) and entries[key].length is None]
        return [key for key in ("general.architecture", *_PRECISION_KEYS) if key in entries] + settings

    def companion_of(self, spec: TensorSpec) -> str | None:
        """Return the name of another tensor, if only that shows that this one's layer has sequences."""
        marker = self._marker_of_layer.get(_layer_of(spec.name))
        return None if self._marks_sequences(spec.name) else marker

    def why_no_product(self, record: Record) -> str | None:
        """Say why the model does not multiply by a tensor, or why ggml could not."""
        if len(record.shape) < 2:
            return "a vector"
        if len(record.shape) > 3 or not record.weights:
            return "empty, or with four axes or more"
        if not record.type.has_whole_rows(record.shape):
            return "its rows are not whole blocks"
        return other_use(record, self.facts)

    def _stack(self, record: Record, dims: Dims) -> TensorSpec:
        """Attention permutes the activations of its stacks, but for the values' when it is not flash attention."""
        spec, role = TensorSpec(record.name, record.type, dims), _role_of(record.name)
        if role == "attn_k_b":  # it meets the part of each query that comes before the rotated one
            padding = self._count("rope.dimension_count") or _USUAL_ROPE_COLUMNS
            return spec._replace(forms=(Form.TOKEN_BY_TOKEN,), head_padding=min(padding, dims.columns))
        if role == "attn_v_b":
            return spec._replace(forms=(Form.TOKEN_BY_TOKEN, Form.PLAIN))
        return spec._replace(forms=(Form.TOKEN_BY_TOKEN,)) if is_reshaped_at_load(record) else spec

    def spec(self, record: Record) -> TensorSpec:
        """Describe the product with a tensor that has one."""
        name, dims = record.name, record.dims
        groups = self._count("attention.output_group_count") or 1
        if is_reshaped_at_load(record) and dims.experts == 1 and dims.rows % groups == 0:
            dims = Dims(groups, dims.rows // groups, dims.columns)
        spec = TensorSpec(name, record.type, dims, is_looked_up=name == EMBEDDING)
        if len(record.shape) == 3 and (is_routed(record) or has_foreign_names([record])):
            picks = min(self._count("expert_used_count") or _USUAL_PICKS, dims.experts)
            spec = spec._replace(picks=picks, row_per_pick=_SECOND_PRODUCT in name)
        elif dims.experts > 1:
            return self._stack(record, dims)
        elif _layer_of(name) in self._marker_of_layer and not _role_of(name).startswith("ffn_"):
            spec = spec._replace(forms=(Form.PLAIN, Form.FOUR_AXES if self._is_lightning else Form.THREE_AXES))
        activations = LeastPrecision.Q8 if name in self._wider_activations else LeastPrecision.ANY
        return spec._replace(accumulator=self._accumulator(record), activations=activations)
