"""An architecture from a user's file: the one in the guide."""

import re
from pathlib import Path

import numpy as np
import pyggml_models
import pytest

import pyggml as gg
from pyggml.formats import open_model
from tests.formats.files import REFERENCE, write_gguf
from tests.runtime.reference import assert_close, assert_greedy, expected

ROOT = Path(__file__).parents[2]


@pytest.fixture
def phi3_file(tmp_path):
    """Qwen 2 computes the same as Phi-3, whose matrices are joined."""
    files = open_model(REFERENCE / "qwen2" / "model.gguf")
    arrays = {name: stored.floats() for name, stored in files.tensors.items()}
    for block in ("blk.0", "blk.1"):
        for kind in ("weight", "bias"):
            arrays[f"{block}.attn_qkv.{kind}"] = np.concatenate([arrays.pop(f"{block}.attn_{x}.{kind}") for x in "qkv"])
        arrays[f"{block}.ffn_up.weight"] = np.concatenate(
            [arrays.pop(f"{block}.ffn_{x}.weight") for x in ("gate", "up")]
        )
    metadata = {key.replace("qwen2", "phi3"): value for key, value in files.metadata.items() if key.startswith("qwen2")}
    yield write_gguf(tmp_path / "phi3.gguf", {"general.architecture": "phi3"} | metadata, arrays)
    pyggml_models.ARCHITECTURES.pop("phi3", None)


def test_the_guides_architecture_loads_once_it_is_registered(phi3_file):
    with pytest.raises(gg.ModelError, match=r"pyggml_models\.register"):
        gg.load(phi3_file)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/adding-a-model.md").read_text("utf-8"), re.DOTALL)[1], {})

    model, (tokens, logits) = gg.load(phi3_file), expected("qwen2")
    for flash_attn in (True, False):
        assert_close(model.context(flash_attn=flash_attn).decode(tokens, n_logits=70), logits[10:])
    assert model.context().trace(tokens, "Qcur-1")["Qcur-1"].shape == (80, 2, 32)
    assert_greedy("qwen2", tokens, gg.LLM(model).generate(tokens, temperature=0, max_tokens=5).token_ids)


def test_only_a_transformer_can_be_registered():
    with pytest.raises(TypeError, match=r"subclass of nn\.Transformer"):
        pyggml_models.register("mine", object)


def test_the_built_in_architectures_use_only_public_names():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "models").glob("*.py"))
    assert not re.search(r"(from|import) pyggml\.", source)
    for prefix, module in (("gg", gg), ("nn", gg.nn)):
        assert set(re.findall(rf"\b{prefix}\.(\w+)", source)) <= set(module.__all__)
