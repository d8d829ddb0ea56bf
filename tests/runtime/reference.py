"""The tiny reference models, transformers' logits for them, and ways to compare."""

import dataclasses
import functools

import numpy as np

import pyggml as gg
from pyggml.formats import open_model
from tests.formats.files import REFERENCE

ONE_OF_EACH_CACHE = ["llama", "gemma3", "deepseek-v3"]  # plain, windowed (by 16 positions) and V-less
EXACT = {"type_k": "f32", "type_v": "f32"}


@functools.cache
def model(name, file="model.gguf"):
    return gg.load(REFERENCE / name / file)


def changed(name, metadata=(), tensors=()):
    """A reference model with other settings or weights. None removes one."""
    files = open_model(REFERENCE / name / "model.gguf")
    metadata, tensors = (
        {key: value for key, value in (old | dict(new)).items() if value is not None}
        for old, new in ((files.metadata, metadata), (files.tensors, tensors))
    )
    return gg.Model(dataclasses.replace(files, metadata=metadata, tensors=tensors))


def weight(name, tensor):
    return open_model(REFERENCE / name / "model.gguf").tensors[tensor].floats()


@functools.cache
def expected(name):
    """80 tokens, and the logits that follow each."""
    with np.load(REFERENCE / name / "expected.npz") as file:
        return file["tokens"].reshape(-1).tolist(), file["logits"].reshape(80, -1)


def nmse(got, want):
    assert got.shape == want.shape
    return np.sum((got - want) ** 2, axis=-1) / np.sum(want**2, axis=-1)


def assert_close(got, want):
    errors = nmse(got, want)
    assert np.percentile(errors, 90) < 1e-4
    assert errors.max() < 1e-3


def uncached(name, tokens, n_logits=1):
    """The logits that a context of its own gives for these tokens, in one batch."""
    context = _plain_context(name)
    context.cache.clear()
    return context.decode(tokens, n_logits=n_logits)


@functools.cache
def _plain_context(name):
    return model(name).context(n_ctx=2048, n_ubatch=2048, swa_full=True, **EXACT)


def assert_greedy(name, prompt, answer):
    """Each token of the answer is the likeliest one, or as good as tied with it."""
    logits = uncached(name, prompt + answer[:-1], len(answer))
    assert np.max(logits.max(axis=1) - logits[np.arange(len(answer)), answer]) < 0.02


def random_tokens(n, seed):
    return np.random.default_rng(seed).integers(3, 384, n).tolist()


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
