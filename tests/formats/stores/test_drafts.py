"""How the name of a draft finds a head that lies beside its model."""

import shutil

import pytest

import pyggml as gg
from pyggml.formats.gguf.file_names import choose_gguf
from pyggml.formats.stores.drafts import locate_draft
from pyggml.formats.stores.hub_cache import keep_listing
from tests.formats.files import GEMMA_MTP, REFERENCE
from tests.formats.stores.test_ollama import pull  # noqa: F401 - a fixture

PUBLISHED = [
    *("g-Q4_K_M.gguf", "g-Q8_0.gguf", "g-MTP-Q2_K.gguf", "mmproj-F16.gguf"),
    *("mtp-g.gguf", "MTP/mtp-g-BF16.gguf", "MTP/mtp-g-Q8_0.gguf", "MTP/._mtp-Q8_0.gguf"),
]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        (None, "g-Q4_K_M.gguf"),
        ("Q8_0", "g-Q8_0.gguf"),
        ("MTP-Q2_K", "g-MTP-Q2_K.gguf"),
        ("mtp", "MTP/mtp-g-Q8_0.gguf"),
        ("mtp-bf16", "MTP/mtp-g-BF16.gguf"),
        ("mtp-g.gguf", "mtp-g.gguf"),
    ],
)
def test_only_a_tag_that_asks_for_a_head_gets_one(tag, chosen):
    assert choose_gguf(PUBLISHED, tag, "here") == chosen


def test_a_repository_of_heads_lists_them():
    with pytest.raises(gg.ModelError, match=r"only draft heads; choose one of: mtp-g\.gguf"):
        choose_gguf(["mtp-g.gguf"], None, "here")


@pytest.mark.parametrize("head", ["mtp-g.gguf", "MTP/g-Q8_0-MTP.gguf", "gemma-4-E2B-it-assistant-F16.gguf"])
def test_one_folder_serves_as_the_model_and_as_its_draft(tmp_path, head):
    (tmp_path / head).parent.mkdir(exist_ok=True)
    shutil.copy(REFERENCE / GEMMA_MTP / "model.gguf", tmp_path / "gemma-4-E2B-it-F16.gguf")
    shutil.copy(REFERENCE / GEMMA_MTP / "assistant.gguf", tmp_path / head)
    llm = gg.LLM(tmp_path, draft=tmp_path, n_ctx=32)
    assert "draft_output" in llm.context.trace([5, 6], "draft_output")


def test_another_folder_gives_its_model_or_else_its_head(tmp_path):
    elsewhere = [REFERENCE / "llama/model.gguf"]
    (tmp_path / "mtp-g.gguf").touch()
    assert locate_draft(tmp_path, elsewhere) == tmp_path / "mtp-g.gguf"
    (tmp_path / "g.gguf").touch()
    assert locate_draft(tmp_path, elsewhere) == tmp_path


@pytest.mark.parametrize(
    ("source", "meant"),
    [("o/g", "o/g:mtp"), ("o/g:BF16", "o/g:mtp-BF16"), ("o/g:Q2_K", "o/g:Q2_K"), ("o/small", "o/small")],
)
def test_the_model_s_own_repository_means_its_head(tmp_path, source, meant):
    snapshot = tmp_path / "models--o--g" / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    keep_listing(snapshot, PUBLISHED)
    assert locate_draft(source, [snapshot / "g-Q4_K_M.gguf"]) == meant


def test_the_model_s_own_name_in_ollama_means_its_draft_layer(pull):  # noqa: F811
    blob = pull("registry.ollama.ai/library/tiny/latest", draft="the head")
    assert locate_draft("ollama:tiny", [blob]).read_text() == "the head"
    assert locate_draft("ollama:tiny", [blob.with_name("sha256-0")]) == "ollama:tiny"
