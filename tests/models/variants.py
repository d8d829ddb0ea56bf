"""Tiny checkpoints and adapters for the options that the reference models do not exercise.

A weight's values follow from its name, so only the names, the shapes and transformers' logits are stored, in
tests/data/variants.npz. `python -m tests.models.make_variants` writes that file.
"""

# ruff: noqa: C408

import functools
import json
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy

DATA = Path(__file__).parents[1] / "data" / "variants.npz"
TOKENS = np.random.RandomState(0).randint(3, 40, 48).tolist()

SMALL = dict(
    vocab_size=40, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, pad_token_id=0, bos_token_id=1, eos_token_id=2,
)  # fmt: skip
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64, rope_theta=100.0)
WINDOW, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
DELTA = dict(
    head_dim=16, linear_key_head_dim=8, linear_value_head_dim=12, linear_num_key_heads=2, linear_num_value_heads=6,
    linear_conv_kernel_dim=3, num_hidden_layers=3,
)  # fmt: skip
GEMMA4 = dict(head_dim=8, sliding_window=7, num_hidden_layers=4, vocab_size_per_layer_input=40)
GLM = dict(
    num_key_value_heads=4, kv_lora_rank=16, q_lora_rank=24, qk_nope_head_dim=12, qk_rope_head_dim=8, v_head_dim=10,
    n_routed_experts=8, num_experts_per_tok=3, moe_intermediate_size=16, num_hidden_layers=3,
)  # fmt: skip
GRANITE = dict(embedding_multiplier=3.0, attention_multiplier=0.2, residual_multiplier=0.6, logits_scaling=2.0)
GRANITE_H = GRANITE | dict(mamba_n_heads=4, mamba_d_state=10, mamba_chunk_size=16, shared_intermediate_size=40)
NEMOTRON = dict(head_dim=12, mamba_num_heads=6, mamba_head_dim=10, ssm_state_size=20, n_groups=3, chunk_size=16)
LONGROPE = dict(type="longrope", short_factor=[1.0, 1.5, 2.0], long_factor=[2.0, 5.0, 9.0])
PHI3 = dict(partial_rotary_factor=0.75, max_position_embeddings=512, rope_theta=50.0)


def config(model_type, *common, **own):
    return functools.reduce(dict.__or__, (*common, own), SMALL | {"model_type": model_type})


CONFIGS = {
    "llama-untied-head": config("llama", tie_word_embeddings=True),  # its weights are saved untied
    "llama-yarn-mscale": config("llama", rope_scaling=YARN | dict(mscale=2.0, mscale_all_dim=0.5, truncate=False)),
    "mixtral-window": config("mixtral", num_local_experts=3, num_experts_per_tok=1, sliding_window=9, head_dim=12),
    "qwen3-moe-mixed": config(
        "qwen3_moe", num_experts=5, num_experts_per_tok=3, moe_intermediate_size=16, num_hidden_layers=4,
        decoder_sparse_step=2, mlp_only_layers=[3], use_sliding_window=True, sliding_window=9, attention_bias=True,
        rope_scaling=YARN | dict(attention_factor=1.5),
    ),
    "qwen3.5-uneven": config(
        "qwen3_5_text", DELTA, layer_types=[FULL, LINEAR, LINEAR], attention_bias=True, num_attention_heads=6,
        rope_parameters=YARN | dict(partial_rotary_factor=0.5),
    ),
    "qwen3.5-moe": config(
        "qwen3_5_moe_text", DELTA, full_attention_interval=3, num_experts=5, num_experts_per_tok=2,
        moe_intermediate_size=16, shared_expert_intermediate_size=24,
    ),
    "gemma4-moe": config(
        "gemma4_text", GEMMA4, layer_types=[WINDOW, FULL, WINDOW, FULL], hidden_size_per_layer_input=0,
        global_head_dim=16, attention_k_eq_v=True, num_global_key_value_heads=1, enable_moe_block=True, num_experts=5,
        top_k_experts=2, moe_intermediate_size=16,
    ),
    "gemma4-per-layer-config": config(
        "gemma4_text", GEMMA4, layer_types=[FULL, WINDOW, WINDOW, FULL], hidden_size_per_layer_input=8,
        num_kv_shared_layers=2, attention_bias=True, tie_word_embeddings=False,
        per_layer_config={str(i): dict(head_dim=24, num_key_value_heads=4) for i in (0, 3)},
        rope_parameters={
            WINDOW: dict(rope_type="default", rope_theta=50.0),
            FULL: dict(rope_type="proportional", rope_theta=100.0, partial_rotary_factor=0.5, factor=2.0),
        },
    ),
    "gemma4-unified": config(
        "gemma4_unified_text", GEMMA4, layer_types=[WINDOW, WINDOW, FULL, FULL], global_head_dim=16,
        attention_k_eq_v=True, num_global_key_value_heads=1, final_logit_softcapping=3.0,
    ),
    "gemma3": config("gemma3_text", head_dim=8, sliding_window=7, layer_types=[WINDOW, FULL]),
    "gpt-oss-defaults": config("gpt_oss", head_dim=8, num_local_experts=5, sliding_window=7),
    "gpt-oss-own-limits": config(
        "gpt_oss", head_dim=8, num_local_experts=5, num_experts_per_tok=2, sliding_window=7, swiglu_limit=0.8,
        swiglu_alpha=1.0, layer_types=[FULL, WINDOW], rope_parameters=YARN, attention_bias=False,
    ),
    "glm-groups": config(
        "glm4_moe_lite", GLM, n_group=4, topk_group=2, n_shared_experts=2, rms_norm_eps=0.05, attention_bias=True,
        mlp_layer_types=["sparse", "dense", "sparse"], rope_parameters=YARN | dict(mscale=0.5, mscale_all_dim=1.5),
    ),
    "glm-halved-rope": config(
        "glm4_moe_lite", GLM, rope_interleave=False, q_lora_rank=None, norm_topk_prob=False, rope_parameters=YARN,
        n_shared_experts=0,
    ),
    "phi3-long": config("phi3", PHI3, original_max_position_embeddings=32, rope_scaling=LONGROPE),
    "phi3-short": config(
        "phi3", PHI3, original_max_position_embeddings=64, rope_scaling=LONGROPE | dict(type="su"), sliding_window=9
    ),
    "smollm3-window": config(
        "smollm3", no_rope_layer_interval=2, use_sliding_window=True, sliding_window=9, mlp_bias=True,
        attention_bias=True, rope_scaling=YARN,
    ),
    "lfm2-old-config": config(
        "lfm2", num_hidden_layers=3, full_attn_idxs=[1], conv_bias=True, conv_L_cache=4, block_ff_dim=60,
        block_multiple_of=16, block_ffn_dim_multiplier=1.3, tie_embedding=False, norm_eps=0.01,
    ),
    "lfm2-one-tap": config("lfm2", layer_types=["conv", "conv"], conv_L_cache=1, block_auto_adjust_ff_dim=False),
    "lfm2-moe-plain-shares": config(
        "lfm2_moe", layer_types=["conv", FULL, "conv"], num_hidden_layers=3, num_dense_layers=0, num_experts=5,
        num_experts_per_tok=3, moe_intermediate_size=16, use_expert_bias=False, norm_topk_prob=False,
        routed_scaling_factor=1.5, tie_embedding=False, conv_bias=True, rope_theta=100.0,
    ),
    "lfm2-moe-defaults": config(
        "lfm2_moe", layer_types=["conv", "conv", FULL], num_hidden_layers=3, num_experts=6, moe_intermediate_size=16
    ),
    "lfm3-defaults": config("lfm3", head_dim=16, num_hidden_layers=5, sliding_window=7),
    "lfm3-bare": config(
        "lfm3", head_dim=12, layer_types=[FULL, "conv", WINDOW], num_hidden_layers=3, sliding_window=9, norm_eps=0.01,
        use_sandwich_norm=False, use_attention_gate=False, attention_bias=True, conv_bias=True, conv_L_cache=2,
        tie_word_embeddings=False, rope_parameters={WINDOW: dict(rope_type="default", rope_theta=50.0), FULL: YARN},
    ),
    "lfm3-only-windows": config("lfm3", head_dim=8, layer_types=["conv", WINDOW], sliding_window=7),
    "glm4-moe-head-norms": config(
        "glm4_moe", head_dim=16, use_qk_norm=True, attention_bias=True, num_hidden_layers=4, first_k_dense_replace=2,
        n_routed_experts=8, num_experts_per_tok=3, n_group=4, topk_group=2, n_shared_experts=2,
        moe_intermediate_size=16, routed_scaling_factor=2.5, rope_theta=100.0, partial_rotary_factor=0.5,
    ),
    "glm4-moe-tied": config(
        "glm4_moe", n_routed_experts=5, num_experts_per_tok=2, moe_intermediate_size=16, norm_topk_prob=False,
        tie_word_embeddings=True, rope_scaling=YARN,
    ),
    "qwen3-next-mixed": config(
        "qwen3_next", DELTA, full_attention_interval=2, num_experts=5, num_experts_per_tok=2, mlp_only_layers=[1],
        moe_intermediate_size=16, shared_expert_intermediate_size=24, norm_topk_prob=False, rope_scaling=YARN,
        tie_word_embeddings=True,
    ),
    "qwen3-next-square-heads": config(
        "qwen3_next", DELTA, layer_types=[LINEAR, FULL, LINEAR], linear_value_head_dim=8, num_experts=12,
        moe_intermediate_size=16, shared_expert_intermediate_size=24, rope_theta=100.0, partial_rotary_factor=0.5,
    ),
    "olmo2": config("olmo2", tie_word_embeddings=True, rope_theta=100.0, attention_bias=True),
    "olmo3-defaults": config("olmo3", num_hidden_layers=5, sliding_window=7, rope_theta=100.0),
    "olmo3-two-ropes": config(
        "olmo3", layer_types=[FULL, WINDOW], sliding_window=7,
        rope_parameters={WINDOW: dict(rope_type="default", rope_theta=50.0), FULL: YARN | dict(attention_factor=1.5)},
    ),
    "granite-biases": config("granite", attention_bias=True, mlp_bias=True, rope_theta=100.0),
    "granite-moe": config("granitemoe", GRANITE, num_local_experts=5, num_experts_per_tok=3, tie_word_embeddings=True),
    "granite-moe-shared": config("granitemoeshared", GRANITE, shared_intermediate_size=40),
    "granite-4-plain": config(
        "granitemoehybrid", GRANITE_H, layer_types=["attention"] * 2, position_embedding_type="rope",
        num_local_experts=0, num_experts_per_tok=0, rope_theta=100.0,
    ),
    "granite-hybrid-dense": config(
        "granitemoehybrid", GRANITE_H, layer_types=[LINEAR, FULL], num_local_experts=0, mamba_n_groups=2,
        mamba_conv_bias=False, mamba_d_conv=3,
    ),
    "granite-hybrid-rope": config(
        "granitemoehybrid", GRANITE_H, layers_block_type=["attention", "mamba"], position_embedding_type="rope",
        mamba_expand=3, mamba_proj_bias=True, attention_bias=True, rope_theta=100.0,
    ),
    "granite-only-mamba": config("granitemoehybrid", GRANITE_H, num_local_experts=0),
    "nemotron-h-biases": config(
        "nemotron_h", NEMOTRON, hybrid_override_pattern="-M*-M", num_hidden_layers=5, use_bias=True, mlp_bias=True,
        layer_norm_epsilon=0.01, mamba_n_groups=2, mamba_d_conv=2, use_conv_bias=False,
    ),
    "nemotron-h-latent": config(
        "nemotron_h", NEMOTRON, layers_block_type=["mamba", "moe", "attention", "moe"], num_hidden_layers=4,
        moe_latent_size=20, moe_intermediate_size=16, moe_shared_expert_intermediate_size=24, n_group=4, topk_group=2,
        num_experts_per_tok=3, routed_scaling_factor=5.0, num_nextn_predict_layers=1,
    ),
    "nemotron-h-mixed": config(
        "nemotron_h", NEMOTRON, layers_block_type=[LINEAR, "mlp", "moe", FULL], num_hidden_layers=4,
        moe_intermediate_size=16, moe_shared_expert_intermediate_size=24, norm_topk_prob=False,
        tie_word_embeddings=True,
    ),
    "gpt2": dict(model_type="gpt2", vocab_size=40, n_embd=32, n_layer=2, n_head=4, n_positions=64),
    "gpt2-scales": dict(
        model_type="gpt2", vocab_size=40, n_embd=32, n_layer=3, n_head=2, n_positions=64, n_inner=40,
        scale_attn_weights=False, scale_attn_by_inverse_layer_idx=True, tie_word_embeddings=False,
    ),
}  # fmt: skip

# Each has a base, and arguments for PEFT's LoraConfig.
ADAPTERS = {
    "patterns": ("llama-yarn-mscale", dict(
        use_rslora=True, target_modules=["q_proj", "k_proj", "down_proj", "lm_head"],
        rank_pattern={"layers.1.self_attn.k_proj": 2, "k_proj": 6, "proj": 1},
        alpha_pattern={r"^model\.layers\.0\..*_proj": 3, "lm_head": 1},
    )),
    "tied-embeddings": ("gemma3", dict(target_modules=["embed_tokens", "v_proj"])),
    "tied-head": ("gemma3", dict(target_modules=["lm_head"])),
    "saved-modules": ("smollm3-window", dict(
        target_modules=["q_proj", "up_proj"], modules_to_save=["input_layernorm", "k_proj"], bias="lora_only"
    )),
    "delta-net": ("qwen3.5-uneven", dict(target_modules="all-linear")),
    "grouped-delta-net": ("qwen3-next-mixed", dict(target_modules=["in_proj_qkvz", "in_proj_ba", "out_proj"])),
    "mamba": ("granite-hybrid-dense", dict(target_modules=["in_proj", "k_proj", "input_linear", "output_linear"])),
    "gate-and-values": ("granite-4-plain", dict(target_modules="all-linear")),
    "mixers": ("nemotron-h-biases", dict(target_modules=["in_proj", "q_proj", "k_proj", "up_proj", "down_proj"])),
    "fused": ("phi3-short", dict(target_modules="all-linear")),
    "transposed": ("gpt2", dict(target_modules=["c_attn", "c_proj", "c_fc", "wpe"], fan_in_fan_out=True)),
    "latent": ("glm-groups", dict(target_modules=["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"])),
    "shared-layers": ("gemma4-per-layer-config", dict(target_modules="all-linear")),
    "k-as-v": ("gemma4-moe", dict(target_modules=["k_proj", "router.proj"])),
    "convolutions": ("lfm2-old-config", dict(target_modules=["in_proj", "out_proj", "w1", "w2", "w3"])),
}  # fmt: skip


def values(name, shape):
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape).astype(np.float32)
    if name.endswith(("bias", "sinks", "A_log")) or "lora_B" in name or "lora_embedding" in name:
        return 0.3 * noise
    return 0.7 + 0.2 * noise if len(shape) == 1 else noise / np.float32(np.sqrt(shape[-1]))


def write(folder, config_file, settings, weights_file, shapes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / config_file).write_text(json.dumps(settings))
    safetensors.numpy.save_file({name: values(name, shape) for name, shape in shapes.items()}, folder / weights_file)
    return folder


@functools.cache
def stored():
    with np.load(DATA) as file:
        return json.loads(file["index"].tobytes()), {name: file[name] for name in file if name != "index"}


def checkpoint(parent, name):
    """The folder of a variant, and transformers' logits for TOKENS."""
    index, logits = stored()
    return write(parent / name, "config.json", CONFIGS[name], "model.safetensors", index[name]), logits[name]


def adapter(parent, name):
    """The folder of an adapter, and PEFT's logits for TOKENS."""
    index, logits = stored()
    settings, shapes = index[name]
    return write(parent / name, "adapter_config.json", settings, "adapter_model.safetensors", shapes), logits[name]
