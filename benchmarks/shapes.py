"""GGUF files with the shapes of real models, random weights and no vocabulary. They are good only for timing."""

import ctypes
import functools
import os
import re

import gguf
import llama_cpp
import numpy as np
from peers import llama_log


def feed_forward(width, hidden, suffix="", n_experts=None):
    stack = (n_experts,) if n_experts else ()
    sizes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    return {"ffn_norm": (width,)} | {f"ffn_{name}{suffix}": stack + size for name, size in sizes.items()}


def settings(n_vocab, width, hidden, n_head, n_head_kv, k_dim, v_dim):
    attention = {"head_count": n_head, "head_count_kv": n_head_kv, "key_length": k_dim, "value_length": v_dim}
    return {f"attention.{key}": value for key, value in (attention | {"layer_norm_rms_epsilon": 1e-6}).items()} | {
        "vocab_size": n_vocab,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "context_length": 32768,
        "rope.freq_base": 5e5,
    }


def llama(n_layer, n_vocab, width, hidden, n_head, n_head_kv, head_dim):
    """Like those below, it gives the architecture, its settings, and the NumPy shapes of each layer's tensors."""
    q, kv = n_head * head_dim, n_head_kv * head_dim
    layer = {"attn_q": (q, width), "attn_k": (kv, width), "attn_v": (kv, width), "attn_output": (width, q)}
    layer |= {"attn_norm": (width,)} | feed_forward(width, hidden)
    return "llama", settings(n_vocab, width, hidden, n_head, n_head_kv, head_dim, head_dim), [layer] * n_layer


def gemma3_1b():
    _, keys, layers = llama(26, 262144, 1152, 6912, 4, 1, 256)
    norms = {"attn_q_norm": (256,), "attn_k_norm": (256,), "post_attention_norm": (1152,), "post_ffw_norm": (1152,)}
    return "gemma3", keys | {"attention.sliding_window": 512}, [layer | norms for layer in layers]


def mla_4layer():
    """Four layers as wide as DeepSeek-V2-Lite's, with 16 experts and a low-rank Q."""
    width, n_head, rank, q_rank, expert = 2048, 16, 512, 1536, 1408
    keys = settings(32000, width, 10944, n_head, 1, rank + 64, rank) | {
        "attention.key_length_mla": 192,
        "attention.value_length_mla": 128,
        "attention.kv_lora_rank": rank,
        "attention.q_lora_rank": q_rank,
        "rope.dimension_count": 64,
        "leading_dense_block_count": 1,
        "expert_count": 16,
        "expert_used_count": 6,
        "expert_shared_count": 2,
        "expert_feed_forward_length": expert,
        "expert_weights_scale": 1.0,
    }
    attention = {
        "attn_norm": (width,),
        "attn_q_a": (q_rank, width),
        "attn_q_a_norm": (q_rank,),
        "attn_q_b": (n_head * 192, q_rank),
        "attn_kv_a_mqa": (rank + 64, width),
        "attn_kv_a_norm": (rank,),
        "attn_k_b": (n_head, rank, 128),
        "attn_v_b": (n_head, 128, rank),
        "attn_output": (width, n_head * 128),
    }
    experts = feed_forward(width, expert, "_exps", 16) | feed_forward(width, 2 * expert, "_shexp")
    sparse = attention | experts | {"ffn_gate_inp": (16, width)}
    return "deepseek2", keys, [attention | feed_forward(width, 10944), sparse, sparse, sparse]


def with_later_norm(layer):
    """Some families have another name for the norm before the feed-forward layer."""
    return {name.replace("ffn_norm", "post_attention_norm"): shape for name, shape in layer.items()}


def qwen35_08b():
    _, keys, (layer,) = llama(1, 248320, 1024, 3584, 8, 2, 256)
    keys |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0], "full_attention_interval": 4}
    ssm = {"conv_kernel": 4, "state_size": 128, "group_count": 16, "time_step_rank": 16, "inner_size": 2048}
    attention = layer | {"attn_q": (4096, 1024), "attn_q_norm": (256,), "attn_k_norm": (256,)}
    delta_net = {"attn_norm": (1024,), "attn_qkv": (6144, 1024), "attn_gate": (2048, 1024), "ssm_out": (1024, 2048)}
    delta_net |= {"ssm_beta": (16, 1024), "ssm_alpha": (16, 1024), "ssm_conv1d": (6144, 4), "ssm_norm": (128,)}
    delta_net |= {"ssm_a": (16,), "ssm_dt.bias": (16,)} | feed_forward(1024, 3584)
    layers = ([with_later_norm(delta_net)] * 3 + [with_later_norm(attention)]) * 6
    return "qwen35", keys | {f"ssm.{key}": value for key, value in ssm.items()}, layers


def granite_hybrid(n_layer, attending, width, hidden):
    """Granite 4.0-H without experts. Its layers have Mamba-2, but for the `attending` ones."""
    _, keys, (attention,) = llama(1, 100352, width, hidden, 12, 4, width // 12)
    inner = 2 * width
    channels = inner + 2 * 128
    ssm = {"conv_kernel": 4, "state_size": 128, "group_count": 1, "time_step_rank": 48, "inner_size": inner}
    keys |= {f"ssm.{key}": value for key, value in ssm.items()}
    keys |= {"embedding_scale": 12.0, "residual_scale": 0.22, "logit_scale": 6.0, "rope.scaling.finetuned": False}
    keys["attention.head_count_kv"] = [4 if index in attending else 0 for index in range(n_layer)]
    mamba = {"attn_norm": (width,), "ssm_in": (inner + channels + 48, width), "ssm_out": (width, inner)}
    mamba |= {"ssm_conv1d": (channels, 4), "ssm_conv1d.bias": (channels,), "ssm_norm": (inner,)}
    mamba |= {"ssm_a": (48, 1), "ssm_d": (48, 1), "ssm_dt.bias": (48,)} | feed_forward(width, hidden)
    return "granitehybrid", keys, [attention if index in attending else mamba for index in range(n_layer)]


def with_next_block(architecture, keys, layers):
    """The same model with a draft head: one more block like its last."""
    width = keys["embedding_length"]
    norms = {f"nextn.{name}": (width,) for name in ("enorm", "hnorm", "shared_head_norm")}
    head = layers[-1] | norms | {"nextn.eh_proj": (width, 2 * width)}
    return architecture, keys | {"nextn_predict_layers": 1}, [*layers, head]


def with_experts(width, hidden, n_head, n_head_kv, head_dim, n_experts, n_used):
    """The settings and a layer of a model whose every layer is a mixture of experts."""
    _, keys, (layer,) = llama(1, 16000, width, hidden, n_head, n_head_kv, head_dim)
    keys |= {"expert_count": n_experts, "expert_used_count": n_used, "expert_feed_forward_length": hidden}
    attention = {name: shape for name, shape in layer.items() if name.startswith("attn")}
    return keys, attention | {"ffn_gate_inp": (n_experts, width)} | feed_forward(width, hidden, "_exps", n_experts)


def qwen3_moe_3layer():
    keys, layer = with_experts(2048, 768, 32, 4, 128, n_experts=128, n_used=8)
    return "qwen3moe", keys, [layer | {"attn_q_norm": (128,), "attn_k_norm": (128,)}] * 3


def gpt_oss_2layer():
    keys, layer = with_experts(2880, 2880, 64, 8, 64, n_experts=32, n_used=4)
    biases = {f"{name}.bias": shape[:-1] for name, shape in layer.items() if len(shape) > 1}
    layer = with_later_norm(layer) | biases | {"attn_sinks": (64,)}
    return "gpt-oss", keys | {"attention.sliding_window": 128}, [layer] * 2


SHAPES = {
    "llama-135m": llama(30, 49152, 576, 1536, 9, 3, 64),  # SmolLM2-135M
    "llama-1b": llama(16, 128256, 2048, 8192, 32, 8, 64),  # Llama 3.2 1B
    "gemma3-1b": gemma3_1b(),
    "mla-4layer": mla_4layer(),
    "qwen3.5-0.8b": qwen35_08b(),
    "qwen3.5-0.8b-mtp": with_next_block(*qwen35_08b()),
    "granite-4.0-h-350m": granite_hybrid(32, (10, 13, 17, 27), 768, 2048),
    "granite-4.0-h-1b": granite_hybrid(40, (5, 15, 25, 35), 1536, 4096),
    "qwen3-moe-3layer": qwen3_moe_3layer(),  # of Qwen3-30B-A3B
    "gpt-oss-2layer": gpt_oss_2layer(),  # of gpt-oss-20b
}


def tensors_of(architecture, keys, layers):
    """The shape of each tensor, by its name in the file."""
    vocabulary = keys["vocab_size"], keys["embedding_length"]
    shapes = {"token_embd": vocabulary, "output_norm": vocabulary[1:]}
    shapes |= {"output": vocabulary} if architecture in ("qwen3moe", "gpt-oss") else {}
    for index, layer in enumerate(layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    bare = ".bias", "ssm_a", "ssm_d"
    return {name if name.endswith(bare) else f"{name}.weight": shape for name, shape in shapes.items()}


def is_matrix(name, shape):
    """The others stay F32."""
    return len(shape) > 1 and not re.search("bias|gate_inp|conv1d|ssm_[ad]$", name)


def start_file(path, architecture, keys, layers, types):
    """A writer that waits for the tensors' data."""
    writer = gguf.GGUFWriter(path, architecture)
    adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool, list: writer.add_array}
    for key, value in (keys | {"block_count": len(layers)}).items():
        adders[type(value)](f"{architecture}.{key}", value)
    writer.add_tokenizer_model("none")
    for name, shape in tensors_of(architecture, keys, layers).items():
        in_bytes = gguf.quant_shape_to_byte_shape(shape, types[name])
        writer.add_tensor_info(name, in_bytes, np.uint8, int(np.prod(in_bytes)), types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer


def quantize(source, path, file_type, dry_run=False):
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.dry_run = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{file_type}"), dry_run
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(params)):
        raise SystemExit(f"llama.cpp could not write {path}")


def types_in(path, shape, file_type):
    """Each tensor's type, as llama.cpp chooses it in a dry run on an F16 file without data."""
    Type, tensors = gguf.GGMLQuantizationType, tensors_of(*shape)
    types = {name: Type.F16 if is_matrix(name, size) else Type.F32 for name, size in tensors.items()}
    start_file(path, *shape, types).close()
    os.truncate(path, 2**20 + sum(4 * int(np.prod(size)) + 32 for size in tensors.values()))
    llama_log.clear()
    quantize(path, path, file_type, dry_run=True)
    chosen = re.findall(r"\] (\S+) +- \[.* MiB \((\w+)\)", "".join(llama_log))
    if not chosen and file_type != "F16":
        raise SystemExit("llama.cpp's dry run named no types; use the version of the peer extra")
    return types | {name: Type[type.upper()] for name, type in chosen}


@functools.cache
def noise(type):
    """A prime number of runs of 256 normal values, quantized by ggml. Repeating them is as good for timing as more."""
    values, importance = 0.02 * np.random.default_rng(0).standard_normal((2003, 256), np.float32), np.ones(256, "f")
    blocks = np.empty(gguf.quant_shape_to_byte_shape(values.shape, type), np.uint8)
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (values, blocks, importance)]
    sizes = [ctypes.c_int64(size) for size in (0, *values.shape)]
    llama_cpp.llama_cpp._lib.ggml_quantize_chunk(int(type), *pointers[:2], *sizes, pointers[2])
    return blocks


def data_of(name, shape, type, rng):
    if is_matrix(name, shape):
        shifted = np.roll(noise(type), rng.integers(2003), axis=0)
        return np.resize(shifted, gguf.quant_shape_to_byte_shape(shape, type))
    values = 0.02 * rng.standard_normal(shape, np.float32)
    if name.endswith("ssm_a"):
        return -0.1 - abs(values)
    if "ssm_norm" in name:  # at full strength, random delta nets amplify rounding until no two engines agree
        return values
    return values * 10 if "conv1d" in name else values + name.endswith("norm.weight")


def file_for(folder, name, file_type):
    """The path of a shape's file, which is written if it is not there."""
    path, rng = folder / f"{name}-{file_type}.gguf", np.random.default_rng(0)
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".part")
        types = types_in(draft, SHAPES[name], file_type)
        writer = start_file(draft, *SHAPES[name], types)
        for tensor, shape in tensors_of(*SHAPES[name]).items():
            writer.write_tensor_data(data_of(tensor, shape, types[tensor], rng))
        writer.close()
        draft.replace(path)
    return path
