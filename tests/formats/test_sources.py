import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gguf
import numpy as np
import pytest

from pyggml import ModelError, ShapeError
from pyggml.formats import open_model
from tests.formats.files import REFERENCE, checkpoint_copy

GGUF = REFERENCE / "llama/model.gguf"


def test_a_blob_without_an_extension_opens_from_an_odd_folder_under_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    (tmp_path / "mes modèles [1]").mkdir()
    shutil.copy(GGUF, tmp_path / "mes modèles [1]/sha256-0123")
    assert open_model("~/mes modèles [1]/sha256-0123").tensors.keys() == open_model(GGUF).tensors.keys()


def test_a_file_of_a_checkpoint_stands_for_its_folder():
    assert open_model(REFERENCE / "llama/model.safetensors").folder == REFERENCE / "llama"


@pytest.mark.parametrize(("source", "message"), [("", "no file"), ("models/x.gguf", "no file"), (REFERENCE, "neither")])
def test_what_is_not_a_model_is_explained(source, message):
    with pytest.raises(ModelError, match=message):
        open_model(source)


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
    with pytest.raises(ShapeError, match="Q8_0"):
        open_model(GGUF, quantize="q4_k_m")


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
        body = files[parts[5]].read_bytes()
        self.answer(200, body, {"X-Repo-Commit": "a" * 40, "ETag": f'"{hashlib.sha1(parts[5].encode()).hexdigest()}"'})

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
        print(pyggml.formats.open_model(source).paths[0].name)
    except pyggml.ModelError as error:
        print(error)
"""


@pytest.fixture
def hub(tmp_path):
    """A mock hub. Its `open` runs in another process, because the client reads its address at import."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests = []
    server.repos = {
        "quants": dict.fromkeys(["m-Q4_K_M.gguf", "m-Q8_0.gguf", "m-IQ4_XS.gguf", "mmproj-Q8_0.gguf"], GGUF),
        "checkpoint": {path.name: path for path in (REFERENCE / "llama").iterdir()},
    }
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
    environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
    server.open = lambda *sources: subprocess.run(
        [sys.executable, "-c", OPEN_EACH, *sources], env=environment, capture_output=True, text=True, check=True
    ).stdout.splitlines()
    server.fetched = lambda: {p.split("/")[-1] for verb, p in server.requests if verb == "GET" and "/resolve/" in p}
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_tag_fetches_only_its_file_and_later_needs_no_network(hub):
    assert hub.open("o/quants:q8_0") == ["m-Q8_0.gguf"]
    assert hub.fetched() == {"m-Q8_0.gguf"}
    hub.requests.clear()
    assert hub.open("o/quants:Q8_0") == ["m-Q8_0.gguf"]
    assert not hub.requests


def test_a_checkpoint_fetches_only_what_it_needs_and_later_needs_no_network(hub):
    assert hub.open("o/checkpoint") == ["model.safetensors"]
    assert hub.fetched() == hub.repos["checkpoint"].keys() - {"model.gguf", "expected.npz"}
    hub.requests.clear()
    assert hub.open("o/checkpoint") == ["model.safetensors"]
    assert not hub.requests


def test_the_hub_explains_its_choices_and_refusals(hub):
    default, tag, gated, missing = hub.open("o/quants", "o/quants:Q5_K_M", "o/gated", "o/missing")
    assert default == "m-Q4_K_M.gguf"
    assert "choose one of: m-IQ4_XS.gguf, m-Q4_K_M.gguf, m-Q8_0.gguf" in tag
    assert "is gated" in gated
    assert "hf auth login" in gated
    assert "neither a local path nor a repository" in missing
