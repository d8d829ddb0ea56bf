"""Bring DeepSeek's older weight layout up to the one that needs no V cache."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pyggml.formats.settings import Settings
from pyggml.formats.stored import Bytes, ModelFiles, StoredTensor, as_bytes
from pyggml.graph.types import F16


def split_kv_b(files: ModelFiles) -> ModelFiles:
    """Replace each `attn_kv_b` by `attn_k_b` and `attn_v_b`, and give the metadata its MLA keys."""
    joined = [name for name in files.tensors if name.endswith(".attn_kv_b.weight")]
    if not joined or files.metadata.get("general.architecture") != "deepseek2":
        return files
    prefix, settings = "deepseek2.attention.", Settings(files.metadata, files.name)
    rank, n_head = settings.size(prefix + "kv_lora_rank"), settings.size(prefix + "head_count")
    n_rope = settings.size("deepseek2.rope.dimension_count")
    n_key, n_value = (
        settings.size(f"{prefix}{part}_length" + ("_mla" if f"{prefix}{part}_length_mla" in settings else ""))
        for part in ("key", "value")
    )

    tensors = dict(files.tensors)
    for name in joined:
        kv_b, expected = tensors.pop(name), (rank, n_head * (n_key - n_rope + n_value))
        if kv_b.ne != expected or n_key <= n_rope:
            raise settings.error(f"{name} has sizes {list(kv_b.ne)}, but the metadata implies {list(expected)}")
        k_b, v_b = _halves(kv_b, n_head, n_key - n_rope, n_value)
        tensors |= {name.replace("kv_b", "k_b"): k_b, name.replace("kv_b", "v_b"): v_b}

    sizes = {"head_count_kv": 1, "key_length": rank + n_rope, "value_length": rank}
    sizes |= {"key_length_mla": n_key, "value_length_mla": n_value}
    return replace(files, tensors=tensors, metadata=files.metadata | {prefix + key: n for key, n in sizes.items()})


def _halves(kv_b: StoredTensor, n_head: int, n_nope: int, n_value: int) -> tuple[StoredTensor, StoredTensor]:
    """For each head, `kv_b` has K's rows and then V's. K's are transposed, across blocks if they are quantized."""
    rank = kv_b.ne[0]
    k_source = kv_b.converted(F16) if kv_b.type.is_quantized else kv_b

    def read_k() -> Bytes:
        rows = k_source.read().view(np.dtype(f"u{k_source.type.type_size}")).reshape(n_head, -1, rank)
        return as_bytes(rows[:, :n_nope].swapaxes(1, 2))

    def read_v() -> Bytes:
        return as_bytes(kv_b.read().reshape(n_head, n_nope + n_value, -1)[:, n_nope:])

    return (
        StoredTensor(k_source.type, (n_nope, rank, n_head), read_k),
        StoredTensor(kv_b.type, (rank, n_value, n_head), read_v),
    )
