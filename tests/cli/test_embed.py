"""`embed`, and `convert` and `inspect` on encoders."""

import json
from pathlib import Path

import numpy as np
import pytest

import pyggml as gg
from tests.conftest import downloaded
from tests.formats.files import edit_json
from tests.runtime.encoders import FOLDER, QUERIES, REAL_EMBEDDERS, TEXTS, copy, qwen3_embedder

EXPECTED = np.load(FOLDER / "expected.npz")


def rows(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_each_line_of_a_file_gets_its_vector(cli, tmp_path):
    (tmp_path / "in.txt").write_bytes("\r\n".join([*TEXTS, ""]).encode("utf-8-sig"))
    command = "embed", FOLDER / "bert", "-f", tmp_path / "in.txt"
    assert "text 4 has" in (error := cli(*command, status=1).stderr)
    assert "--truncate" in error
    np.testing.assert_allclose(rows(cli(*command, "--truncate")), EXPECTED["bert"], atol=1e-4)
    assert not cli(*command, "--truncate", "-o", tmp_path / "out.npy").stdout
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), EXPECTED["bert"], atol=1e-4)
    assert "cannot write" in cli(*command, "-o", tmp_path / "in.txt", status=1).stderr


def test_a_cross_encoder_scores_the_arguments(cli):
    command = "embed", FOLDER / "bert-reranker", *TEXTS[:4]
    np.testing.assert_allclose(rows(cli(*command, "--query", QUERIES[0])), EXPECTED["bert-reranker"][0, :4], atol=1e-4)
    assert "--query is for cross-encoders" in cli(*command, status=1).stderr


@pytest.mark.parametrize("name", ["bert", "xlm-roberta", "bert-reranker", "xlm-reranker", "qwen3"])
def test_a_converted_encoder_gives_the_same_results(cli, tmp_path, name):
    cli("convert", qwen3_embedder(tmp_path) if name == "qwen3" else FOLDER / name, tmp_path / "m.gguf", "--type", "f32")
    encoder = gg.Encoder(tmp_path / "m.gguf")
    if encoder.is_reranker:
        got = [encoder.score(query, TEXTS, truncate=True) for query in QUERIES]
    else:
        got = encoder.embed(TEXTS, truncate=True, prompt_name="query" if name == "qwen3" else None)
    np.testing.assert_allclose(got, EXPECTED[name], atol=2e-3 if name == "qwen3" else 1e-4)


def test_a_unigram_tokenizers_normalizer_survives_converting(cli, tmp_path):
    folder, real = copy(tmp_path, "xlm-roberta"), Path(downloaded(REAL_EMBEDDERS[1]), "tokenizer.json")
    edit_json(folder / "tokenizer.json", normalizer=json.loads(real.read_bytes())["normalizer"])
    cli("convert", folder, tmp_path / "m.gguf")
    tokenizer = gg.Tokenizer.load(tmp_path / "m.gguf")
    assert tokenizer.encode("\N{LATIN SMALL LIGATURE FI}") == tokenizer.encode("fi")


def test_inspect_does_not_take_an_encoder_for_a_model_that_cannot_run(cli):
    assert json.loads(cli("inspect", FOLDER / "bert", "--json").stdout)["error"] is None
    assert "KV cache" not in cli("inspect", FOLDER / "bert").stdout


@pytest.mark.peer
def test_llama_cpp_runs_a_converted_encoder_alike(cli, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    cli("convert", downloaded(REAL_EMBEDDERS[0]), tmp_path / "m.gguf")
    peer = llama_cpp.Llama(str(tmp_path / "m.gguf"), embedding=True, n_threads=1, verbose=False)
    np.testing.assert_allclose(peer.embed(TEXTS[0], normalize=True), EXPECTED["all-MiniLM-L6-v2"][0], atol=3e-3)
