"""Make model files for tests, with the gguf and safetensors libraries."""

import json
import shutil
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 - gives NumPy its bfloat16
import safetensors.numpy

REFERENCE = Path(__file__).parents[1] / "data" / "reference-models"
MODELS = ["llama", "qwen2", "qwen3", "gemma2", "gemma2-27b-rule", "gemma3", "deepseek-v2-lite", "deepseek-v3"]
THIRD_SET = "../reference-models-3/"  # makes a name in that set serve as one in the first
QWEN3_NEXT = THIRD_SET + "qwen3-next"
LFM3 = THIRD_SET + "lfm3"  # which has convolutions, windows and full layers
NEWER_MODELS = [QWEN3_NEXT, LFM3, *(THIRD_SET + name for name in ("glm4-moe", "lfm2-moe", "olmo3", "ministral3"))]
GRANITE_HYBRID = THIRD_SET + "granite-hybrid"
NEMOTRON_H = THIRD_SET + "nemotron-h-moe"  # some of whose blocks keep nothing
QWEN_MTP = THIRD_SET + "qwen3.5-mtp"
GLM_MTP = THIRD_SET + "glm4-moe-lite-mtp"
GEMMA_MTP = THIRD_SET + "gemma4-mtp"  # whose head is in assistant/ and assistant.gguf
WITH_OWN_HEAD = [QWEN_MTP, GLM_MTP, THIRD_SET + "glm4-moe"]
MORE_MODELS = [
    *(QWEN_MTP, GLM_MTP, GEMMA_MTP),
    *(GRANITE_HYBRID, NEMOTRON_H, THIRD_SET + "granite", THIRD_SET + "nemotron-h"),
    *NEWER_MODELS,
    *("qwen3.5", "lfm2", "gemma4", "gpt-oss", "gpt-oss-mxfp4", "glm4-moe-lite"),
    *("qwen3-moe", "mixtral", "phi3", "smollm3"),
]


def checkpoint_copy(parent, model, **changes):
    folder = shutil.copytree(REFERENCE / model, parent / model, ignore=shutil.ignore_patterns("*.gguf", "*.npz"))
    if changes:
        edit_json(folder / "config.json", **changes)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def read_weights(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def write_weights(folder, weights, shards=1):
    (folder / "model.safetensors").unlink()
    if shards == 1:
        return safetensors.numpy.save_file(weights, folder / "model.safetensors")
    where = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(weights)}
    for file in set(where.values()):
        safetensors.numpy.save_file({name: weights[name] for name in weights if where[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))


def write_gguf(path, metadata, arrays=None, **options):
    """An array may be given with its block type, as a pair."""
    writer = gguf.GGUFWriter(path, metadata.get("general.architecture", "llama"), **options)
    for key, value in metadata.items():
        if key != "general.architecture":
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, array in (arrays or {}).items():
        array, block_type = array if isinstance(array, tuple) else (array, None)
        writer.add_tensor(name, array, raw_dtype=block_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
