import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from pyggml import ModelError, ShapeError
from pyggml.cpu.simd import FOLLOWS_LOADS
from pyggml.formats import open_model
from pyggml.formats.stores.locate import locate_adapter
from tests.formats.files import GEMMA_MTP, QWEN_MTP, REFERENCE, checkpoint_copy, read_weights, write_gguf

GGUF = REFERENCE / "llama/model.gguf"


def test_a_blob_without_an_extension_opens_from_an_odd_folder_under_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    (tmp_path / "mes modèles [1]").mkdir()
    shutil.copy(GGUF, tmp_path / "mes modèles [1]/sha256-0123")
    assert open_model("~/mes modèles [1]/sha256-0123").tensors.keys() == open_model(GGUF).tensors.keys()


def test_a_file_of_a_checkpoint_stands_for_its_folder():
    assert open_model(REFERENCE / "llama/model.safetensors").folder == REFERENCE / "llama"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tuned.safetensors", "would not be read"),
        ("config-long.json", "would not be read"),
        ("adapter_model.safetensors", "is a LoRA adapter"),
    ],
)
def test_a_file_that_its_folder_would_be_read_without_is_refused(tmp_path, name, message):
    (path := checkpoint_copy(tmp_path, "llama") / name).touch()
    with pytest.raises(ModelError, match=message):
        open_model(path)


@pytest.mark.parametrize(
    ("source", "message"),
    [("", "no file"), ("models/x.gguf", "no file"), ("models/x.GGUF", "no file"), (REFERENCE, "neither")],
)
def test_what_is_not_a_model_is_explained(source, message):
    with pytest.raises(ModelError, match=message):
        open_model(source)


@pytest.mark.parametrize(
    ("model", "others"),
    [
        ("MODEL.GGUF", ["._MODEL.GGUF", ".DS_Store", "Thumbs.db", "__MACOSX/._MODEL.GGUF", "MODEL.GGUF.crdownload"]),
        ("m-Q8_0.gguf", ["MMPROJ-F16.GGUF", "imatrix_m.gguf", "m.imatrix.gguf", "mtp-m-Q4_K_M.gguf", "old.gguf/x"]),
        ("m-IQ4_XS-imatrix.gguf", ["README.md"]),
        ("m.q4_k_m.Gguf", ["m.Q8_0.gguf", "m-UD-Q4_K_M.gguf"]),
        ("Q8_0/m-Q8_0.gguf", [".cache/huggingface/x.gguf", "README.md"]),
    ],
)
def test_the_model_is_found_among_what_else_a_folder_holds(tmp_path, model, others):
    for name in (model, *others):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(GGUF.read_bytes() if name == model else b"other")
    (tmp_path / "gone.gguf").symlink_to("nowhere")
    assert open_model(tmp_path).paths == (tmp_path / model,)
    with pytest.raises(ModelError, match="link to nowhere"):
        open_model(tmp_path / "gone.gguf")


def test_an_adapter_is_passed_over_but_two_models_are_ambiguous(tmp_path):
    write_gguf(tmp_path / "style-lora-Q4_K_M.gguf", {"general.type": "adapter"})
    shutil.copy(GGUF, tmp_path / "merged-lora-Q4_K_M.gguf")
    assert open_model(tmp_path).name == "merged-lora-Q4_K_M"
    assert locate_adapter(tmp_path).name == "style-lora-Q4_K_M.gguf"
    shutil.copy(GGUF, tmp_path / "other-Q4_K_M.gguf")
    with pytest.raises(ModelError, match=r"choose one of: merged-lora-Q4_K_M\.gguf, other"):
        open_model(tmp_path)


def test_pickles_are_not_read(tmp_path):
    folder = checkpoint_copy(tmp_path, "llama")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="pickles"):
        open_model(folder)


@pytest.mark.parametrize("type", ["q8_0", "q4_0"])
def test_quantizing_at_load_equals_the_gguf_package(type):
    plain, quantized = open_model(REFERENCE / "deepseek-v3"), open_model(REFERENCE / "deepseek-v3", quantize=type)
    kind = gguf.GGMLQuantizationType[type.upper()]
    for name in ("blk.0.attn_output.weight", "blk.1.ffn_up_exps.weight"):
        want = gguf.quantize(plain.tensors[name].floats(), kind)
        np.testing.assert_array_equal(quantized.tensors[name].read(), want.reshape(-1))
    kept = [quantized.tensors[f"{name}.weight"].type.name for name in ("output", "output_norm", "blk.1.ffn_gate_inp")]
    assert kept == ["Q8_0", "F32", "F32"]


def test_a_type_that_cannot_be_written_is_refused():
    with pytest.raises(ShapeError, match=r"(?i)Q8_0"):
        open_model(GGUF, quantize="iq2_xxs")


class Hub(BaseHTTPRequestHandler):
    """The two routes of the hub that a download uses."""

    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        parts = self.path.partition("?")[0].removeprefix("/api/models").split("/", 5)
        repo, files = parts[2], self.server.repos.get(parts[2])
        if files is None:
            return self.answer(401, b"{}", {"X-Error-Code": "GatedRepo" if repo == "gated" else "RepoNotFound"})
        if parts[3] == "tree":
            listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
            return self.answer(200, json.dumps(listing).encode(), {})
        self.server.before_sending(parts[5])
        body, commit = files[parts[5]].read_bytes(), self.server.main if parts[4] == "main" else parts[4]
        self.answer(200, body, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(parts[5].encode()).hexdigest()}"'})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *args):
        pass


OPEN_EACH = """
import sys, pyggml, pyggml.formats
for source in sys.argv[1:]:
    try:
        if source.startswith("lora="):
            print(pyggml.formats.open_model("o/checkpoint", lora=source[5:]).metadata["llama.adapter_digest"])
        else:
            print(pyggml.formats.open_model(source).paths[0].name)
    except pyggml.ModelError as error:
        print(error)
"""


@pytest.fixture
def hub(tmp_path):
    """A mock hub. Its `open` runs in another process, because the client reads its address at import."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests, server.main = [], "a" * 40
    server.before_sending = lambda name: None
    server.repos = {
        "quants": dict.fromkeys(["m-Q4_K_M.gguf", "m-Q8_0.gguf", "m-IQ4_XS.gguf", "mmproj-Q8_0.gguf"], GGUF),
        "lora": {path.name: path for path in (REFERENCE / "lora-llama").iterdir()},
        "lora-gguf": {"style-F16.gguf": REFERENCE / "lora-llama" / "adapter.gguf"},
        "checkpoint": {path.name: path for path in (REFERENCE / "llama").iterdir()},
    }
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
    environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
    server.open = lambda *sources, **more: subprocess.check_output(
        [sys.executable, "-c", OPEN_EACH, *sources], env=environment | more, text=True
    ).splitlines()
    server.fetched = lambda: {p.split("/")[-1] for verb, p in server.requests if verb == "GET" and "/resolve/" in p}
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.slow
def test_a_tag_fetches_only_its_file_and_later_needs_no_network(hub):
    assert hub.open("o/quants:q8_0") == ["m-Q8_0.gguf"]
    assert hub.fetched() == {"m-Q8_0.gguf"}
    hub.main = "b" * 40
    assert hub.open("o/quants:IQ4_XS") == ["m-IQ4_XS.gguf"]
    hub.requests.clear()
    assert hub.open("o/quants:Q8_0") == ["m-Q8_0.gguf"]
    assert not hub.requests


@pytest.mark.slow
def test_kernels_compile_while_the_weights_download(hub, tmp_path):
    def compiled():
        return {path.name.partition("-")[0] for path in tmp_path.glob("kernels/*/pyggml_*")}

    def slowly(name):
        deadline = time.monotonic() + 300
        while "pyggml_interpreter" not in compiled() and time.monotonic() < deadline:
            time.sleep(0.1)

    hub.before_sending = slowly
    patient = dict.fromkeys(["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"], "400")
    assert hub.open("o/quants:Q8_0", PYGGML_CACHE=str(tmp_path / "kernels"), **patient) == ["m-Q8_0.gguf"]
    single = f"pyggml_single_loops_Q8_0_{FOLLOWS_LOADS}"
    assert compiled() >= {"pyggml_band_loops_Q8_0", single, "pyggml_matmul", "pyggml_rope_False"}
    assert any(name.startswith("pyggml_attend_many") for name in compiled())


@pytest.mark.slow
def test_a_checkpoint_fetches_only_what_it_needs_and_later_needs_no_network(hub):
    assert hub.open("o/checkpoint") == ["model.safetensors"]
    assert hub.fetched() == hub.repos["checkpoint"].keys() - {"model.gguf", "expected.npz"}
    hub.requests.clear()
    assert hub.open("o/checkpoint") == ["model.safetensors"]
    assert not hub.requests


@pytest.mark.slow
def test_an_adapter_from_the_hub_is_the_same_as_from_a_folder_and_later_needs_no_network(hub):
    local = [open_model(REFERENCE / "llama", lora=REFERENCE / "lora-llama" / name) for name in ("", "adapter.gguf")]
    digests = [files.metadata["llama.adapter_digest"] for files in local]
    assert hub.open("lora=o/lora", "lora=o/lora-gguf") == digests
    assert not hub.fetched() & {"adapter.gguf", "expected.npz"}
    hub.requests.clear()
    assert hub.open("lora=o/lora", "lora=o/lora-gguf") == digests
    assert not hub.requests


@pytest.mark.slow
def test_the_hub_explains_its_choices_and_refusals(hub):
    sources = "o/quants", "o/quants:Q5_K_M", "o/gated", "o/missing", "o/lora"
    default, tag, gated, missing, misplaced = hub.open(*sources)
    assert "is a LoRA adapter" in misplaced
    assert default == "m-Q4_K_M.gguf"
    assert "choose one of: m-IQ4_XS.gguf, m-Q4_K_M.gguf, m-Q8_0.gguf" in tag
    assert "is gated" in gated
    assert "hf auth login" in gated
    assert "neither a local path nor a repository" in missing


@pytest.mark.slow
def test_a_shared_cache_is_completed_and_then_needs_no_network(hub, tmp_path):
    def filled_by_another_program(commit, *names):
        root = tmp_path / "hub/models--o--checkpoint"
        for folder in (root / "refs", root / "snapshots" / commit):
            folder.mkdir(parents=True, exist_ok=True)
        (root / "refs/main").write_text(commit)
        for name in names:
            shutil.copy(REFERENCE / "llama" / name, root / "snapshots" / commit)
        return root / "snapshots" / commit

    (tmp_path / "template").write_text("{{ messages }}")
    hub.repos["checkpoint"]["chat_template.jinja"] = tmp_path / "template"
    folder = filled_by_another_program("a" * 40, "tokenizer.json", "config.json", "model.safetensors")
    assert "is incomplete" in hub.open("o/checkpoint", HF_HUB_OFFLINE="1")[0]

    hub.main = "b" * 40  # the weights that are here are not replaced
    assert hub.open("o/checkpoint") == ["model.safetensors"]
    assert hub.fetched() == {"chat_template.jinja", "tokenizer_config.json", "generation_config.json"}
    assert (folder / "chat_template.jinja").exists()

    filled_by_another_program("b" * 40, "config.json")
    hub.requests.clear()
    assert hub.open("o/checkpoint") == ["model.safetensors"]
    assert not hub.requests


@pytest.mark.slow
def test_a_draft_head_is_fetched_from_its_own_shard_or_by_its_tag(hub, tmp_path):
    folder = shutil.copytree(REFERENCE / QWEN_MTP, tmp_path / "m", ignore=shutil.ignore_patterns("*.gguf"))
    weights = read_weights(folder)
    (folder / "model.safetensors").unlink()
    where = {name: "mtp.safetensors" if name.startswith("mtp.") else "main.safetensors" for name in weights}
    for file in set(where.values()):
        save_file({name: weights[name] for name in weights if where[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    hub.repos["sharded"] = {path.name: path for path in folder.iterdir()}
    hub.repos["quants"]["MTP/mtp-m-Q8_0.gguf"] = REFERENCE / GEMMA_MTP / "assistant.gguf"
    assert hub.open("o/sharded", "o/quants:mtp", "o/quants") == ["main.safetensors", "mtp-m-Q8_0.gguf", "m-Q4_K_M.gguf"]
    assert "mtp.safetensors" in hub.fetched()
    hub.requests.clear()
    assert hub.open("o/quants:mtp") == ["mtp-m-Q8_0.gguf"]
    assert not hub.requests
