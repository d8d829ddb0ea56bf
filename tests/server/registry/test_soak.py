"""A thousand mixed requests, with room for two of three models."""

import gc
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyggml as gg
from pyggml.graph.storage import Storage
from pyggml.server.registry import lending
from tests.runtime.encoders import FOLDER, TEXTS
from tests.server.registry.serving import BERT, GEMMA, LLAMA, TEMPLATE, client_of, registry_of, until, use

MESSAGES = [{"role": "user", "content": "Hello"}]
LENGTH = 4


def send(client, kind, model, expected):
    options = {"model": model, "messages": MESSAGES, "temperature": 0, "extra_body": {"ignore_eos": True}}
    if kind == "embed":
        (item,) = client.embeddings.create(model="bert", input=TEXTS[0]).data
        np.testing.assert_allclose(item.embedding, expected["bert"], atol=1e-4)
    elif kind == "leave":
        with client.chat.completions.create(**options, stream=True) as stream:
            next(stream)
    elif kind == "stream":
        choices = [
            chunk.choices[0] for chunk in client.chat.completions.create(**options, max_tokens=LENGTH, stream=True)
        ]
        assert "".join(choice.delta.content or "" for choice in choices) == expected[model]
        assert choices[-1].finish_reason == "length"
    else:
        done = client.chat.completions.create(**options, max_tokens=LENGTH)
        assert (done.model, done.choices[0].message.content) == (model, expected[model])
    return kind


def alone(source):
    with gg.LLM(source, n_threads=1) as llm:
        llm.tokenizer.chat_template = TEMPLATE
        return llm.chat(MESSAGES, temperature=0, max_tokens=LENGTH, ignore_eos=True).text


def census(client, registry):
    """The live objects by type, always with the same models freshly loaded."""
    until(lambda: not client.get(f"{client.root}/health", cast_to=object)["requests"])
    for name in ("llama", "gemma3", "bert") * 2:
        use(registry, name)
    until(lambda: not any(thread.name == "pyggml-load" for thread in threading.enumerate()))
    gc.collect()
    return Counter(map(type, gc.get_objects()))


@pytest.mark.slow
def test_1000_mixed_requests_that_force_swaps_lose_no_answer_and_leave_nothing_behind(monkeypatch):
    swaps = []
    give_back_memory = lending.give_back_memory
    monkeypatch.setattr(lending, "give_back_memory", lambda: swaps.append(give_back_memory()))
    expected = {"llama": alone(LLAMA), "gemma3": alone(GEMMA), "bert": np.load(FOLDER / "expected.npz")["bert"][0]}
    assert expected["llama"] != expected["gemma3"]
    rng = random.Random(0)
    kinds = rng.choices(["whole", "stream", "embed", "leave"], [3, 3, 3, 1], k=1000)
    asks = [(kind, rng.choice(["llama", "gemma3"])) for kind in kinds]

    registry = registry_of(LLAMA, GEMMA, BERT, max_models=2)
    answered = []
    counts = []
    with client_of(registry) as client:
        for part in (asks[:200], asks[200:]):
            with ThreadPoolExecutor(12) as pool:
                answered += pool.map(lambda ask: send(client, *ask, expected), part)
            counts.append(census(client, registry))

    early, late = counts
    assert answered == kinds
    assert len(swaps) > 40
    for kind in (gg.LLM, gg.Model, gg.Encoder, gg.Tokenizer, gg.Tensor, Storage):
        assert late[kind] == early[kind], kind
    assert late.total() - early.total() < 800, (late - early).most_common(5)  # under one for each request
