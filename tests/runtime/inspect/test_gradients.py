"""A gradient predicts what a small intervention does to a pass through the cache, which has transformers' logits."""

import numpy as np
import pytest

import pyggml as gg
from tests.formats.files import MODELS, MORE_MODELS, REFERENCE, THIRD_SET
from tests.models import variants
from tests.runtime.reference import EXACT, model, random_tokens

TOKENS = random_tokens(20, 0)  # past the window of the Gemmas
WEIGHTING = np.random.default_rng(1).standard_normal((20, 384), np.float32)


def weighted(logits):
    return gg.sum(logits * WEIGHTING)


def slope_along(context, name, direction, size, tokens=TOKENS):
    """By central differences."""

    def moved(step):
        def move(values, rows):
            if name.startswith("kq_soft_max"):
                return values + step * direction[:, rows.positions, : values.shape[-1]]
            return values + step * direction[rows.positions]

        context.cache.clear()
        with context.intervene({name: move}):
            logits = context.decode(tokens, n_logits=None)
        return np.sum(logits.astype(np.float64) * WEIGHTING[:, : logits.shape[1]])

    return (moved(size) - moved(-size)) / (2 * size)


def assert_predicts(context, name, gradient, values, tokens=TOKENS):
    """Along the gradient itself, and as much again of noise, which would meet whatever it lacks."""
    noise = np.random.default_rng(2).standard_normal(gradient.shape, np.float32)
    if name.startswith("kq_soft_max"):
        gradient = gradient * (values > 0)  # hidden cells have no weight to change
        noise *= values > 0
    length = np.linalg.norm(gradient)
    direction = gradient / (length or 1) + noise / np.linalg.norm(noise)
    want = np.sum(gradient * direction)
    # A step may cross a router's choice, and a smaller one drowns in rounding, so either of two may show it.
    errors = (
        abs(slope_along(context, name, direction, change / (length or 1), tokens) - want) for change in (0.5, 0.05)
    )
    assert any(error <= 0.02 * length for error in errors), name


@pytest.mark.parametrize("name", [name for name in MODELS + MORE_MODELS if "mxfp4" not in name])
def test_the_gradient_at_the_embeddings_passes_through_all_of_a_family(name):
    context = model(name).context(**EXACT)
    (gradient,) = context.gradients(TOKENS, "inp_embd", of=weighted).values()
    assert_predicts(context, "inp_embd", gradient, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["llama", "gemma4", "deepseek-v3", "gpt-oss", "qwen3.5", "lfm2", THIRD_SET + "granite-hybrid"]
)
def test_every_named_tensor_has_its_gradient(name):
    context = model(name).context(**EXACT)
    traced = context.trace(TOKENS, "*")
    gradients = context.gradients(TOKENS, "*", of=weighted)
    floats = {name: values.shape for name, values in traced.items() if values.dtype == np.float32}
    assert {name: gradient.shape for name, gradient in gradients.items()} == floats
    first_of_each_kind = {name.partition("-")[0]: name for name in reversed(gradients)}
    for name in first_of_each_kind.values():
        assert_predicts(context, name, gradients[name], traced[name])


def test_a_long_sequence_has_its_own_rope_factors(tmp_path):
    folder, logits = variants.checkpoint(tmp_path, "phi3-long")
    context = gg.load(folder).context(**EXACT)
    found = context.gradients(variants.TOKENS, "result_output", of=lambda logits: gg.sum(logits**2) / 2)
    np.testing.assert_allclose(found["result_output"], logits, atol=1e-3)


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
def test_the_cache_is_neither_read_nor_changed(name):
    context, untouched = (model(name).context(n_ctx=8, **EXACT) for _ in range(2))
    want = context.gradients(TOKENS, ["l_out-0", "Kcur-*"], of=weighted)
    for each in (context, untouched):
        each.decode([5, 6, 7])
    got = context.gradients(TOKENS, "l_out-0", "Kcur-*", of=weighted)
    np.testing.assert_equal(got, want)
    assert context.cache.n_used == 3
    np.testing.assert_array_equal(context.decode([8]), untouched.decode([8]))


def test_hooks_adapters_and_embeddings_count():
    adapted = gg.load(REFERENCE / "llama", lora=REFERENCE / "lora-llama", repack=False)
    context = adapted.context(hooks={"l_out-0": lambda x: gg.tanh(x)}, **EXACT)
    gradients = context.gradients(None, "inp_embd", "l_out-0", of=weighted, embeddings=adapted.embed(TOKENS))
    for name, gradient in gradients.items():
        assert_predicts(context, name, gradient, None)


@pytest.mark.parametrize("quantize", ["q8_0", None])
def test_quantized_weights_give_nearly_the_gradient_of_floats(quantize):
    name = "llama" if quantize else "gpt-oss-mxfp4"
    rounded = gg.load(REFERENCE / name / "model.gguf", quantize=quantize)
    exact = gg.load(REFERENCE / name / "model.gguf", quantize="f32")
    got, want = (each.context().gradients(TOKENS, "inp_embd", of=weighted)["inp_embd"] for each in (rounded, exact))
    assert np.sum((got - want) ** 2) < 0.01 * np.sum(want**2)


def test_products_that_are_computed_again_give_the_same(monkeypatch):
    context = model("gemma4").context()
    want = context.gradients(TOKENS, "inp_*", of=weighted)
    monkeypatch.setattr("pyggml.runtime.inspect.gradients.SAVED_BYTES", 0)
    for name, got in context.gradients(TOKENS, "inp_*", of=weighted).items():
        np.testing.assert_allclose(got, want[name], rtol=1e-3, atol=1e-4)


def test_later_tokens_and_a_draft_head_have_no_part_in_a_logit():
    found = model(THIRD_SET + "glm4-moe").context().gradients(TOKENS, "l_out-0", "draft_output", of=lambda x: x[9, 7])
    assert np.abs(found["l_out-0"]).max(axis=1).astype(bool).tolist() == [True] * 10 + [False] * 10
    np.testing.assert_array_equal(found["draft_output"], np.zeros((20, 384)))


@pytest.mark.parametrize("n_tokens", [1, 2])
@pytest.mark.parametrize(
    "of",
    [
        lambda logits: logits[-1, 7],
        lambda logits: logits[-1][7],
        lambda logits: gg.sum(logits[-1] * np.eye(384)[7]),
        lambda logits: (logits * 1)[-1, 7],
    ],
)
def test_the_logits_are_indexed_alike_for_any_number_of_tokens(of, n_tokens):
    found = model("llama").context().gradients(TOKENS[:n_tokens], "result_output", of=of)
    want = np.zeros((n_tokens, 384))
    want[-1, 7] = 1
    np.testing.assert_array_equal(found["result_output"], want)


@pytest.mark.parametrize(
    ("name", "of", "error", "words"),
    [
        ("l_out-0", lambda logits: logits[-1], gg.ShapeError, "must return one float"),
        ("l_out-0", lambda logits: np.max(logits.numpy()), TypeError, "must return a Tensor"),
        ("l_out-0", lambda logits: gg.sum(gg.tensor(logits.numpy())), ValueError, "not computed from the lazy"),
        ("l_out-0", 7, TypeError, "must be a function"),
        ("l_out-9", weighted, ValueError, "no tensor is named"),
        ("ffn_moe_topk-1", weighted, ValueError, "holds integers"),
    ],
)
def test_a_bad_call_names_its_cause(name, of, error, words):
    with pytest.raises(error, match=words):
        model("deepseek-v3").context().gradients(TOKENS, name, of=of)


def test_interventions_and_pictures_are_refused_by_name():
    llm = gg.LLM(REFERENCE / THIRD_SET / "smolvlm")
    with llm.intervene({"l_out-0": lambda values, rows: None}), pytest.raises(ValueError, match="interventions"):
        llm.context.gradients(TOKENS, "l_out-0", of=weighted)
    prompt = llm.encode([{"role": "user", "content": [{"type": "image", "image": np.zeros((8, 8, 3), np.uint8)}]}])
    with pytest.raises(ValueError, match="pictures"):
        llm.context.gradients(prompt, "l_out-0", of=weighted)
