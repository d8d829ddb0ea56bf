"""GGUF files with the shapes of real models, random weights and no vocabulary. They are good only for timing."""

import ctypes

import gguf
import llama_cpp
import numpy as np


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
    """Like the two below, it gives the architecture, its settings, and the NumPy shapes of each layer's tensors."""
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


SHAPES = {
    "llama-135m": llama(30, 49152, 576, 1536, 9, 3, 64),  # SmolLM2-135M
    "llama-1b": llama(16, 128256, 2048, 8192, 32, 8, 64),  # Llama 3.2 1B
    "gemma3-1b": gemma3_1b(),
    "mla-4layer": mla_4layer(),
}


def write_f16(path, architecture, keys, layers):
    writer, rng, width = gguf.GGUFWriter(path, architecture), np.random.default_rng(0), keys["embedding_length"]
    for key, value in (keys | {"block_count": len(layers)}).items():
        (writer.add_uint32 if isinstance(value, int) else writer.add_float32)(f"{architecture}.{key}", value)
    writer.add_tokenizer_model("none")
    shapes = {"token_embd": (keys["vocab_size"], width), "output_norm": (width,)}
    for index, layer in enumerate(layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    for name, shape in shapes.items():
        values = 0.02 * rng.standard_normal(shape, np.float32) + name.endswith("norm")
        writer.add_tensor(
            f"{name}.weight", values if name.endswith(("norm", "gate_inp")) else values.astype(np.float16)
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantized(f16, type):
    """The file beside `NAME-F16.gguf` in another type, which llama.cpp writes if it is not there."""
    path = f16.with_name(f16.name.replace("F16", type))
    if not path.exists():
        draft, params = path.with_suffix(".part"), llama_cpp.llama_model_quantize_default_params()
        params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{type}")
        if llama_cpp.llama_model_quantize(bytes(f16), bytes(draft), ctypes.byref(params)):
            raise SystemExit(f"llama.cpp could not write {path}")
        draft.replace(path)
    return path


def file_for(folder, name, type):
    """The path of a shape's file, which is written if it is not there."""
    f16 = folder / f"{name}-F16.gguf"
    if not f16.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_f16(f16.with_suffix(".part"), *SHAPES[name])
        f16.with_suffix(".part").replace(f16)
    return quantized(f16, type)
