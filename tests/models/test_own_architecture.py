"""An architecture from a user's file: the one in the guide."""

import re
from pathlib import Path

import pyggml_models
import pytest
from pyggml_models import llama

import pyggml as gg
from pyggml import nn
from tests.formats.files import REFERENCE, checkpoint_copy
from tests.runtime.reference import assert_close, assert_greedy, changed, expected

ROOT = Path(__file__).parents[2]
EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/adding-a-model.md").read_text("utf-8"), re.DOTALL)


@pytest.fixture(autouse=True)
def own_tables(monkeypatch):
    for table in ("ARCHITECTURES", "CHECKPOINTS", "UPGRADES"):
        monkeypatch.setattr(pyggml_models, table, dict(getattr(pyggml_models, table)))


@pytest.mark.parametrize("file", ["model.gguf", ""], ids=["gguf", "checkpoint"])
@pytest.mark.parametrize("example", [0, 1])
def test_the_guides_architectures_replace_the_built_in_one(example, file):
    exec(EXAMPLES[example], names := {})
    model, (tokens, logits) = gg.load(REFERENCE / "phi3" / file), expected("phi3")
    assert type(model.network) is names["Phi3"]
    assert_close(model.context(flash_attn=bool(file)).decode(tokens, n_logits=70), logits[10:])
    assert model.context().trace(tokens, "Qcur-1")["Qcur-1"].shape == (80, 2, 32)
    assert_greedy("phi3", tokens, gg.LLM(model).generate(tokens, temperature=0, max_tokens=5).token_ids)


def test_a_new_family_loads_its_checkpoint_and_converts_it(tmp_path):
    from pyggml.cli.convert import convert

    folder, (tokens, logits) = checkpoint_copy(tmp_path, "phi3", model_type="mine"), expected("phi3")
    with pytest.raises(gg.ModelError, match=r"type .mine., which is not supported; docs/adding-a-model\.md"):
        gg.load(folder)
    exec(EXAMPLES[0].replace('"phi3"', '"mine"'), {})
    convert(str(folder), tmp_path / "mine.gguf")
    model = gg.load(tmp_path / "mine.gguf")
    assert model.metadata["general.architecture"] == "mine"
    assert_close(model.context().decode(tokens, n_logits=None), logits)


def test_a_subclass_may_replace_any_step_of_a_block():
    class Attention(nn.SelfAttention):
        def __init__(self, weights, index):
            super().__init__(weights, index, rope="neox")
            self.q_norm = nn.RMSNorm(weights, "attn_q_norm", self.head_dim)
            self.k_norm = nn.RMSNorm(weights, "attn_k_norm", self.head_dim)

        def queries(self, h):
            return self.q_norm(super().queries(h))

        def keys(self, h):
            return self.k_norm(super().keys(h))

    class Mine(llama.Llama):
        def attention(self, weights, index):
            return Attention(weights, index)

        def feed_forward(self, weights):
            ffn = super().feed_forward(weights)
            return lambda x, step: nn.apply(ffn, x, step)

    pyggml_models.register("qwen3", Mine)
    tokens, logits = expected("qwen3")
    assert_close(changed("qwen3").context().decode(tokens, n_logits=None), logits)


def test_only_a_transformer_can_be_registered():
    with pytest.raises(TypeError, match=r"subclass of nn\.Transformer"):
        pyggml_models.register("mine", object)


def test_the_built_in_architectures_use_only_public_names():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "models").glob("*.py"))
    assert not re.search(r"(from|import) pyggml\.", source)
    for prefix, module in (("gg", gg), ("nn", gg.nn)):
        assert set(re.findall(rf"\b{prefix}\.(\w+)", source)) <= set(module.__all__)
