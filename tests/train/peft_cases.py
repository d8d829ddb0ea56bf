"""The bases, factors and rows of tests/data/peft_training.npz, which make_peft_training.py writes."""

import functools
import json
import zlib
from pathlib import Path

import numpy as np

from tests.models import variants

DATA = Path(__file__).parents[1] / "data" / "peft_training.npz"

FIRST_SET = [
    *("llama", "qwen2", "qwen3", "qwen3-moe", "qwen3.5", "mixtral", "phi3", "smollm3", "lfm2", "gpt-oss"),
    *("gemma2", "gemma3", "gemma4", "deepseek-v2-lite", "deepseek-v3", "glm4-moe-lite"),
]
THIRD_SET = [
    *("glm4-moe", "granite", "granite-hybrid", "lfm2-moe", "lfm3", "nemotron-h", "nemotron-h-moe", "olmo3"),
    *("qwen3-next", "qwen3.5-mtp", "gemma3-vision", "lfm2-vl", "mistral3-vision", "qwen3-vl", "smolvlm"),
]
VARIANTS = ["gpt2", "granite-4-plain", "granite-moe-shared", "qwen3.5-moe", "nemotron-h-latent", "phi3-long"]
FAMILIES = FIRST_SET + THIRD_SET + VARIANTS
TRAINED = ["llama", "qwen3.5", "gemma3", "deepseek-v3"]  # for ten steps

RANK = 3
ALPHA = 5
N_PROJECTIONS = 4

# The ten steps are the first of a longer run, so that they both warm up and decay.
BATCH_SIZE = 2
N_STEPS = 60
LEARNING_RATE = 0.001  # at 0.01, Qwen3.5 so magnifies rounding that PEFT differs from itself by 1e-4
WEIGHT_DECAY = 0.3
MAX_GRAD_NORM = 1.0


def checkpoint(name, scratch):
    """The base's folder."""
    if name in VARIANTS:
        return variants.checkpoint(scratch, name)[0]
    return DATA.parent / ("reference-models" if name in FIRST_SET else "reference-models-3") / name


def noise(name, shape):
    return np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape).astype(np.float32)


def factor(name, shape):
    """Neither A nor B is zero, so both have gradients. The values do not depend on the name's prefix."""
    return 0.05 * noise(name.rpartition("layers.")[2], shape)


def sketch(name, gradient):
    """A few random projections, which stand for the whole gradient in far less room: any change to it moves them."""
    return noise(name, (N_PROJECTIONS, gradient.size)) @ gradient.reshape(-1)


def row(number):
    """Token ids, of which all but a prompt count. The rows differ in length, and are longer than any window."""
    ids = np.random.RandomState(number).randint(12, 40, 41 + number).astype(np.int32)  # lower ones stand for pictures
    return ids, np.arange(len(ids)) > 3 * number


def batch(step):
    """Four rows take turns."""
    return [row((BATCH_SIZE * step + index) % 4) for index in range(BATCH_SIZE)]


@functools.cache
def recorded(name):
    """The factors' `names`, and for `row(1)` the `loss` and their `sketches`. Some also have ten `steps`' losses."""
    with np.load(DATA) as file:
        return json.loads(file["index"].tobytes())[name] | {"sketches": file[name]}
