"""A few tensors of models that llama.cpp calls in a way of their own, with the metadata that shows it."""

from support.gguf_files import STRING, U32, entry, write_gguf
from support.tensors import like_a_model


def write_tensors(path, shapes, architecture="llama", kind="q4_0", deviation=0.02, **counts):
    """`shapes` are by name, without ".weight", and `counts` are the architecture's keys."""
    tensors = [like_a_model(f"{name}.weight", kind, shape, deviation) for name, shape in shapes.items()]
    entries = [entry(f"{architecture}.{key}", U32, value) for key, value in counts.items()]
    return write_gguf(path, tensors, [entry("general.architecture", STRING, architecture), *entries])


def two_layers(path):
    return write_tensors(path, {"blk.0.attn_q": (32, 64), "blk.1.attn_q": (32, 64), "blk.0.ffn_up_exps": (3, 8, 64)})


def short_convolutions(path):
    shapes = {"blk.0.shortconv.in_proj": (24, 64), "blk.0.ffn_up": (16, 64), "blk.1.attn_q": (16, 64)}
    return write_tensors(path, shapes, "lfm2")


def lightning_attention(path):
    shapes = {"blk.0.attn_gate": (16, 64), "blk.0.attn_qkv": (24, 64), "blk.1.attn_q": (16, 64)}
    return write_tensors(path, shapes, "minimax-01")


def asks_for_precision(path):
    return write_tensors(path, {"blk.0.attn_q": (16, 64), "blk.0.ffn_down": (16, 64)}, "glm4")


def latent_attention(path):
    return write_tensors(path, {"blk.0.attn_k_b": (3, 16, 64), "blk.0.attn_v_b": (3, 8, 32)}, "deepseek2")


def tied_head(path):
    return write_tensors(path, {"token_embd": (20, 64), "blk.0.attn_q": (16, 64)})
