"""Which model a request gets, and what the routes say of several."""

import json
import shutil
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import openai
import pytest
from typer.testing import CliRunner

import pyggml as gg
from pyggml.api import ApiError
from pyggml.api.encoding import one_at_a_time
from pyggml.cli import app
from pyggml.formats.stores import snapshots
from pyggml.formats.stores.listing import StoredModel
from pyggml.server import exchange
from pyggml.server.registry import Registry, Room, catalogs
from pyggml.server.registry.names import matching
from pyggml.server.registry.sources import Source
from tests.runtime.encoders import FOLDER, TEXTS
from tests.server.registry.serving import BERT, GEMMA, LLAMA, LOADER, client_of, lend, loaded, registry_of, until, use

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

NOW = datetime.now(UTC)
GREEDY = {"prompt": "Hello", "max_tokens": 6, "temperature": 0}
GIVEN = {
    "gemma3:latest": "ollama:gemma3",
    "gemma3:4b": "ollama:gemma3:4b",
    "qwen3:8b": "ollama:qwen3:8b",
    "org/Tiny-GGUF:Q4_0": "org/Tiny-GGUF:Q4_0",
    "org/Tiny-GGUF:Q8_0": "org/Tiny-GGUF:Q8_0",
    "org/Mini": "org/Mini",
    "smol": "models/smol.gguf",
}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gemma3", ["gemma3:latest"]),
        ("Gemma3:latest", ["gemma3:latest"]),
        ("ollama:gemma3:4b", ["gemma3:4b"]),
        ("qwen3", []),
        ("hf.co/org/Tiny-GGUF:q8_0", ["org/Tiny-GGUF:Q8_0"]),
        ("org/Tiny-GGUF", ["org/Tiny-GGUF:Q4_0", "org/Tiny-GGUF:Q8_0"]),
        ("org/Tiny-GGUF:Q2_K", []),
        ("Mini", ["org/Mini"]),
        ("other/Mini", []),
        ("smol:latest", ["smol"]),
        ("smol.gguf", ["smol"]),
        ("models/smol.gguf", ["smol"]),
    ],
)
def test_spellings_of_a_name(name, expected):
    sources = [Source(own, given, "", 0, NOW) for own, given in GIVEN.items()]
    assert [source.name for source in matching(name, sources)] == expected


def test_requests_get_the_model_that_they_name():
    with client_of(registry_of(LLAMA, GEMMA, BERT, max_models=1)) as client:
        for name, source in (("llama", LLAMA), ("gemma3", GEMMA), ("llama", LLAMA)):
            with gg.LLM(source, n_threads=1) as alone:
                expected = alone.generate(**GREEDY).text
            done = client.completions.create(model=f"{name}:latest", **GREEDY)
            assert (done.model, done.choices[0].text) == (name, expected)
        (item,) = client.embeddings.create(model="bert", input=TEXTS[0]).data
        np.testing.assert_allclose(item.embedding, np.load(FOLDER / "expected.npz")["bert"][0], atol=1e-4)


def test_what_was_not_offered_is_refused_and_nothing_is_loaded_to_describe_a_model():
    registry = registry_of(LLAMA, BERT)
    with client_of(registry) as client:
        for name in ("gemma3", GEMMA, "../gemma3"):
            with pytest.raises(openai.NotFoundError, match="choose one of llama, bert"):
                client.completions.create(model=name, **GREEDY)
        with pytest.raises(openai.NotFoundError, match="llama generates text"):
            client.embeddings.create(model="llama", input="a")
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve("gemma3")
        assert [card.id for card in client.models.list()] == ["llama", "bert"]
        assert client.models.retrieve("llama").context_length == 512
        assert client.get(f"{client.root}/tokenizer_info?model=bert", cast_to=object)["sep_token"] == "[SEP]"
        assert loaded(registry) == set()


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "bert is an encoder"),
        ("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": "a"}]}, "bert is an encoder"),
        ("/api/generate", {"prompt": "a"}, "bert is an encoder"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "bert is not a cross-encoder"),
    ],
)
def test_no_model_goes_for_one_of_the_wrong_kind(route, fields, words):
    registry = registry_of(LLAMA, BERT, max_models=1)
    use(registry, "llama")
    with client_of(registry) as client:
        with pytest.raises(openai.APIStatusError) as refusal:
            client.post(client.root + route, body={"model": "bert"} | fields, cast_to=object)
        assert words in refusal.value.response.text
        assert loaded(registry) == {"llama"}


def test_a_request_unloads_the_model_that_it_got():
    registry = registry_of(LLAMA, BERT)
    use(registry, "llama")
    with client_of(registry) as client:
        client.post(f"{client.root}/api/embed", body={"input": "a", "keep_alive": 0}, cast_to=object)
        assert loaded(registry) == {"llama"}
        client.post(f"{client.root}/api/generate", body={"model": "bert", "stream": False}, cast_to=object)
        assert loaded(registry) == {"llama", "bert"}


def test_a_load_says_nothing_of_tools(caplog):
    use(registry_of(LLAMA, BERT), "llama")
    assert "generic format" not in caplog.text
    LOADER.load_alone(LLAMA).close()
    assert "generic format" in caplog.text


def test_without_a_name_a_request_gets_the_only_model_that_suits():
    with client_of(registry_of(LLAMA, GEMMA, BERT)) as client:
        assert client.post("/embeddings", body={"input": "a"}, cast_to=object)["model"] == "bert"
        with pytest.raises(openai.BadRequestError, match="names no model: choose one of llama, gemma3"):
            client.post("/completions", body=GREEDY, cast_to=object)
    with client_of(registry_of(BERT, LLAMA)) as client:
        assert client.post("/completions", body=GREEDY, cast_to=object)["model"] == "llama"


def test_stored_responses_and_counters_outlast_a_swap():
    with client_of(registry_of(LLAMA, GEMMA, max_models=1)) as client:
        first = client.responses.create(model="llama", input="Hello there", max_output_tokens=3)
        client.completions.create(model="gemma3", **GREEDY)
        second = client.responses.create(model="llama", input="And", previous_response_id=first.id, max_output_tokens=3)
        assert second.usage.input_tokens > first.usage.input_tokens
        total = first.usage.input_tokens + second.usage.input_tokens
        until(lambda: f'prompt_tokens_total{{model="llama"}} {total}.0' in metrics_of(client))
        assert 'pyggml_model_loaded{model="gemma3"} 0.0' in metrics_of(client)
        assert 'pyggml_kv_cache_cells{model="llama"} 512.0' in metrics_of(client)


def metrics_of(client):
    return client.get(f"{client.root}/metrics", cast_to=str)


@pytest.mark.parametrize(
    ("route", "fields", "filler", "ending"),
    [
        ("/v1/completions", {"stream": True}, b":", b"data: [DONE]"),
        ("/v1/completions", {"stream": True, "prompt": "a " * 600}, b":", b"context_length_exceeded"),
        ("/v1/completions", {}, b" ", b"finish_reason"),
        ("/api/generate", {"options": {"num_predict": 2}}, b" ", b"done_reason"),
    ],
)
def test_a_long_wait_for_a_model_is_kept_alive(monkeypatch, route, fields, filler, ending):
    monkeypatch.setattr(exchange, "PATIENCE_SECONDS", 0.02)
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    registry = registry_of(LLAMA, GEMMA, max_models=1)
    body = json.dumps({"model": "gemma3", "prompt": "Hello"} | fields).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with client_of(registry) as client:
        with lend(registry, "llama"):
            response = opener.open(client.root + route, body, timeout=60)
            assert response.read(1) == filler
        with response:
            assert ending in response.read()


def test_with_no_names_the_stores_are_followed(monkeypatch):
    stored = []
    monkeypatch.setattr(catalogs, "stored_models", lambda: stored)
    registry = Registry.of_stored(LOADER, Room())
    with pytest.raises(ApiError, match="pyggml pull"):
        use(registry, "org/one")
    stored += [StoredModel("org/one", "hub", 1, NOW, Path(LLAMA)), StoredModel("org/two", "hub", 1, NOW, Path(BERT))]
    assert use(registry, "org/one") == "org/one"
    assert loaded(registry) == {"org/one"}
    assert [offer.header.embeds for offer in registry.offers()] == [False, True]
    stored[0] = StoredModel("org/one", "hub", 1, NOW, Path(GEMMA))  # pulled again
    assert loaded(registry) == set()
    with lend(registry, "org/one") as (_, llm):
        assert llm.model.metadata["general.architecture"] == "gemma3"
    stored.pop()
    assert [use(registry, name) for name in ("any", "", "one")] == ["org/one"] * 3
    with pytest.raises(ApiError, match="there is no model 'two': choose one of org/one"):
        use(registry, "two")


def test_a_request_downloads_nothing(monkeypatch, tmp_path):
    fetched = []
    monkeypatch.setattr(snapshots, "download", lambda *arguments: fetched.append(arguments))
    snapshot = snapshots.Snapshot(tmp_path / "models--org--name" / "snapshots" / ("0" * 40))
    with gg.LLM(LLAMA, n_threads=1) as llm, lend(Registry.of_one(llm, "m"), "any"):
        with pytest.raises(gg.ModelError, match="a request downloads nothing"):
            snapshot.fetch("mmproj.gguf")
        with pytest.raises(gg.ModelError, match="a request downloads nothing"):
            one_at_a_time(lambda: snapshot.fetch("mmproj.gguf"))  # where the tokens of a picture are counted
        assert fetched == []
        with ThreadPoolExecutor(1) as others:
            others.submit(snapshot.fetch, "mmproj.gguf").result()
    assert len(fetched) == 1


def test_two_files_of_one_name_need_aliases(tmp_path):
    copy = str(shutil.copytree(GEMMA, tmp_path / "llama"))
    with pytest.raises(ValueError, match=r"both be called llama.*--alias"):
        registry_of(LLAMA, copy)
    assert registry_of(LLAMA, copy, aliases=["a", "b"]).find("b").header.metadata["general.architecture"] == "gemma3"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([LLAMA, GEMMA, "--lora", "x"], "--lora belongs to one model"),
        ([LLAMA, "-m", GEMMA, "-md", "x"], "-md belongs to one model"),
        (["--mmproj", "x"], "--mmproj belongs to one model"),
        (["--chat-template", "{{ 1 }}"], "--chat-template belongs to one model"),
        ([LLAMA, GEMMA, "-a", "x"], "one --alias for each"),
        ([LLAMA, GEMMA, "--models-memory", "8"], "with its unit"),
        ([LLAMA, "missing.gguf"], "missing.gguf"),
        (["-ctk", "f17"], "f17"),
    ],
)
def test_the_command_refuses_at_the_start(arguments, words):
    result = CliRunner().invoke(app, ["serve", "--port", "0", *arguments])
    assert result.exit_code == 1
    assert words in result.output
