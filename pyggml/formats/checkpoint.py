"""Present a Hugging Face checkpoint as the GGUF file that it would be converted to."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from pyggml.errors import ModelError
from pyggml.formats import checkpoint_config
from pyggml.formats.safetensors_reader import read_safetensors, weight_files
from pyggml.formats.settings import Settings
from pyggml.formats.stored import Bytes, ModelFiles, StoredTensor, as_bytes, is_router
from pyggml.graph.types import F32

_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate": "ffn_gate_inp",
    "mlp.gate.e_score_correction": "exp_probs_b",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
    **{f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
}
_GEMMA_NAMES = _NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_NAME = re.compile(r"(?:language_model\.|model\.)*(?:layers\.(\d{1,9})\.)?(.+)[._](weight|bias)")
_EXPERT = re.compile(r"(?<=experts\.)(\d{1,9})\.")
_UNUSED = re.compile(r"vision_tower\.|multi_modal_projector\.|rotary_emb\.inv_freq$")


def read_checkpoint(folder: Path, name: str) -> ModelFiles:
    """The model in a folder with config.json and safetensors weights."""
    family, config = checkpoint_config.complete(Settings.read(folder / "config.json"))
    metadata = checkpoint_config.translate(family, config) | {"general.name": name}
    metadata |= checkpoint_config.sampling_defaults(Settings.read(folder / "generation_config.json", optional=True))

    paths = weight_files(folder)
    if not paths[0].exists() and any(folder.glob("pytorch_model*.bin")):
        raise ModelError(f"{folder} holds PyTorch pickles, which can run code and are not read; get it as safetensors")
    stored = {key: tensor for path in paths for key, tensor in read_safetensors(path).items()}
    tensors = _renamed(stored, config, family.architecture)
    _check_embeddings(tensors, config)

    for key, tensor in tensors.items():
        if family.architecture == "llama" and (projection := re.search(r"attn_([qk])\.", key)):
            count = "head_count" if projection[1] == "q" else "head_count_kv"
            tensor = _pair_neighbours(key, tensor, int(metadata[f"llama.attention.{count}"]), config)
        if len(tensor.ne) == 1 or is_router(key):
            # Gemma's norms multiply by 1 + weight, and GGUF stores the sum.
            tensor = _as_f32(tensor, plus=family.architecture.startswith("gemma") and key.endswith("norm.weight"))
        tensors[key] = tensor
    if checkpoint_config.rope_settings(config).values["rope_type"] == "llama3" and "blk.0.attn_q.weight" in tensors:
        factors = checkpoint_config.llama3_frequency_factors(config)
        tensors["rope_freqs.weight"] = StoredTensor(F32, factors.shape, lambda: as_bytes(factors))
    return ModelFiles(name, metadata, tensors, tuple(paths), folder)


def _renamed(stored: dict[str, StoredTensor], config: Settings, architecture: str) -> dict[str, StoredTensor]:
    """The text model's tensors under GGUF's names, with each layer's experts stacked."""
    names = _GEMMA_NAMES if architecture.startswith("gemma") else _NAMES
    n_layer = config.size("num_hidden_layers")
    tensors: dict[str, StoredTensor] = {}
    experts: dict[str, dict[int, StoredTensor]] = defaultdict(dict)
    for original, tensor in stored.items():
        if _UNUSED.search(original):
            continue
        layer, module, suffix = match.groups() if (match := _NAME.fullmatch(original)) else (None, "", "")
        if layer and int(layer) >= n_layer:
            if int(layer) < n_layer + config.get("num_nextn_predict_layers", int, 0):
                continue  # DeepSeek V3's layer for speculative decoding
            raise config.error(f"num_hidden_layers is {n_layer}, but the weights include {original!r}")
        if (known := names.get(_EXPERT.sub("", module))) is None:
            raise config.error(f"the weights include {original!r:.100}, which is not supported in {architecture}")
        if not 1 <= len(tensor.ne) <= 2 or 0 in tensor.ne:
            raise config.error(f"the weight {original!r} has the impossible shape {list(tensor.ne[::-1])}")
        key = f"blk.{int(layer)}.{known}.{suffix}" if layer else f"{known}.{suffix}"
        if expert := _EXPERT.search(module):
            experts[key][int(expert[1])] = tensor
        else:
            tensors[key] = tensor
    return tensors | {key: _stacked(key, parts, config) for key, parts in experts.items()}


def _check_embeddings(tensors: dict[str, StoredTensor], config: Settings) -> None:
    """GGUF ties the output layer by leaving it out, so a checkpoint must have one exactly when it is untied."""
    if "token_embd.weight" not in tensors:
        raise config.error("the weights lack embed_tokens")
    if (rows := tensors["token_embd.weight"].ne[-1]) != config.size("vocab_size"):
        raise config.error(f"vocab_size is {config.size('vocab_size')}, but embed_tokens has {rows} rows")
    if config.get("tie_word_embeddings", bool, False):
        tensors.pop("output.weight", None)
    elif "output.weight" not in tensors:
        raise config.error("tie_word_embeddings is not set, but the weights lack lm_head")


def _stacked(key: str, parts: dict[int, StoredTensor], config: Settings) -> StoredTensor:
    if sorted(parts) != list(range(len(parts))) or len({(part.type, part.ne) for part in parts.values()}) > 1:
        raise config.error(f"some experts of {key} are missing, or differ in shape or type")
    return StoredTensor(
        parts[0].type, (*parts[0].ne, len(parts)), lambda: np.concatenate([parts[i].read() for i in sorted(parts)])
    )


def _pair_neighbours(key: str, tensor: StoredTensor, n_head: int, config: Settings) -> StoredTensor:
    """Reorder Q's or K's rows: a checkpoint's rope pairs the halves of a head, and GGUF's llama pairs neighbours."""
    size = checkpoint_config.head_size(config)
    if tensor.ne[-1] != n_head * size or size % 2:
        raise config.error(f"{key} has {tensor.ne[-1]} rows, which is not {n_head} heads of an even size {size}")

    def read() -> Bytes:
        return as_bytes(tensor.read().reshape(n_head, 2, size // 2, -1).swapaxes(1, 2))

    return StoredTensor(tensor.type, tensor.ne, read)


def _as_f32(tensor: StoredTensor, *, plus: int) -> StoredTensor:
    return StoredTensor(F32, tensor.ne, lambda: as_bytes(tensor.floats() + np.float32(plus)))
