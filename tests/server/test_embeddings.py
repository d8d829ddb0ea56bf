"""An encoder behind the server, against sentence-transformers' results."""

import numpy as np
import openai
import pytest

import pyggml as gg
from tests.models import embedders
from tests.runtime.encoders import FOLDER, QUERIES, TEXTS
from tests.server.test_stress import client_of

EXPECTED = np.load(FOLDER / "expected.npz")


@pytest.fixture(scope="module")
def client():
    with gg.Encoder(FOLDER / "bert", n_threads=1) as encoder, client_of(encoder) as client:
        yield client


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])  # the client asks for base64 by itself
def test_embeddings_come_as_floats_or_base64(client, options):
    done = client.embeddings.create(model="m", input=TEXTS, extra_body={"truncate": True}, **options)
    np.testing.assert_allclose([item.embedding for item in done.data], EXPECTED["bert"], atol=1e-4)
    assert ([item.index for item in done.data], done.usage.prompt_tokens > 20) == (list(range(len(TEXTS))), True)


def test_fewer_dimensions_are_normalized_again(client):
    (item,), want = client.embeddings.create(model="m", input=TEXTS[0], dimensions=8).data, EXPECTED["bert"][0, :8]
    np.testing.assert_allclose(item.embedding, want / np.linalg.norm(want), atol=1e-3)


def test_refusals_say_what_the_model_can_do(client):
    with pytest.raises(openai.BadRequestError, match="text 4"):
        client.embeddings.create(model="m", input=TEXTS)
    with pytest.raises(openai.BadRequestError, match="not a cross-encoder"):
        client.post("/rerank", body={"query": "a", "documents": ["b"]}, cast_to=object)
    with pytest.raises(openai.NotFoundError, match="/v1/embeddings"):
        client.responses.create(model="m", input="a")


def test_documents_are_ranked_best_first():
    body = {"query": QUERIES[0], "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 3, "truncate": True}
    with gg.Encoder(FOLDER / "bert-reranker", n_threads=1) as encoder, client_of(encoder) as client:
        results = client.post("/rerank", body=body | {"return_documents": True}, cast_to=object)["results"]
    want = EXPECTED["bert-reranker"][0]
    assert [result["document"]["text"] for result in results] == [TEXTS[index] for index in np.argsort(-want)[:3]]
    np.testing.assert_allclose([result["relevance_score"] for result in results], np.sort(want)[::-1][:3], atol=1e-4)


def test_an_embedder_with_windows_and_dense_layers_takes_a_prompts_name(tmp_path):
    folder = embedders.variant("embeddinggemma-prompted", tmp_path)
    with gg.Encoder(folder, n_threads=1) as encoder, client_of(encoder) as client:
        document, query = (
            client.embeddings.create(model="m", input=embedders.TEXTS, extra_body={"prompt_name": name}).data
            for name in ("document", "query")
        )
    want = np.load(embedders.EXPECTED)["embeddinggemma-prompted"]
    np.testing.assert_allclose([item.embedding for item in document], want, atol=1e-4)
    assert not np.allclose(query[0].embedding, want[0], atol=1e-2)
