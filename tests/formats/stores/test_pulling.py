"""`pyggml pull`, against a hub that cuts connections."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import ThreadingHTTPServer

import numpy as np
import pytest

from tests.formats.files import REFERENCE, THIRD_SET, checkpoint_copy, read_weights, write_gguf, write_weights
from tests.formats.stores.test_sources import GGUF, Hub
from tests.runtime.encoders import FOLDER

pytestmark = pytest.mark.slow

VISION = REFERENCE / (THIRD_SET + "gemma3-vision")


class FlakyHub(Hub):
    """It names a file by its SHA-256 and takes ranges, as the hub does. `server.sent(body)` is what gets through."""

    def answer(self, status, body, headers):
        if "ETag" in headers:
            headers["ETag"] = f'"{hashlib.sha256(body).hexdigest()}"'
        if self.command == "HEAD" or not self.path.endswith((".gguf", ".safetensors")):
            return super().answer(status, body, headers)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if self.server.takes_ranges else 0
        self.server.starts.append(start)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(body) - start)
        self.end_headers()
        self.wfile.write(self.server.sent(body[start:]))
        self.server.after_sending()


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), FlakyHub)
    server.requests = []
    server.starts = []
    server.main = "a" * 40
    server.takes_ranges = True
    server.before_sending = lambda name: None
    server.after_sending = lambda: None
    server.sent = lambda body: body
    server.repos = {"quants": dict.fromkeys(["m-Q4_K_M.gguf", "m-Q8_0.gguf"], GGUF)}
    server.blobs = lambda: list(tmp_path.glob("hub/*/blobs/*"))
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
    environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1", "OLLAMA_MODELS": str(tmp_path / "none")}

    def start(*arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([sys.executable, *arguments], env=environment, text=True, **pipes, **options)

    def python(*arguments, status=0):
        with start(*arguments) as process:
            output = process.communicate(timeout=300)
        assert process.returncode == status, output
        return output

    server.start = start
    server.python = python
    server.cli = lambda *arguments, **options: python("-m", "pyggml", *arguments, **options)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


USE_ALL = """
import pyggml as gg
from pyggml.formats import open_model
from pyggml.formats.towers import TowerSource
gg.load("o/shards").tokenizer.encode("a")
gg.Encoder("o/embedder")
for source in ("o/vision", "o/vision-gguf:F32"):
    TowerSource(open_model(source)).open()
"""


def test_all_that_was_pulled_is_listed_and_used_without_a_request(hub, tmp_path):
    shards = checkpoint_copy(tmp_path, "llama")
    write_weights(shards, read_weights(shards), shards=2)
    hub.repos["shards"] = files_of(shards)
    hub.repos["embedder"] = files_of(FOLDER / "bert")
    hub.repos["vision"] = files_of(VISION)
    hub.repos["vision-gguf"] = {"m-F32.gguf": VISION / "model.gguf", "mmproj-F32.gguf": VISION / "mmproj.gguf"}
    sources = ["o/embedder", "o/shards", "o/vision", "o/vision-gguf:F32"]
    for source in sources:
        out, err = hub.cli("pull", source)
        assert (out, "100%" in err, f"{source} (" in err) == ("", True, True)
    hub.requests.clear()
    hub.python("-c", USE_ALL)
    hub.cli("pull", "o/vision-gguf:F32")
    assert [line.split()[0] for line in hub.cli("list")[0].splitlines()[1:]] == sources
    assert not hub.requests


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a signal")
def test_a_pull_goes_on_after_ctrl_c(hub):
    half = GGUF.stat().st_size // 2
    interrupted = threading.Event()
    hub.sent = lambda body: body[:half]
    hub.after_sending = lambda: interrupted.wait(300)
    heed_ctrl_c = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    with hub.start("-m", "pyggml", "pull", "o/quants:Q8_0", preexec_fn=heed_ctrl_c) as process:
        while process.poll() is None and not any(blob.stat().st_size for blob in hub.blobs()):
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=300)
    interrupted.set()
    assert (process.returncode, "pyggml pull o/quants:Q8_0" in err, "Traceback" in err) == (130, True, False)
    assert hub.cli("list")[0] == ""
    n_kept = hub.blobs()[0].stat().st_size
    hub.sent = lambda body: body
    hub.cli("pull", "o/quants:Q8_0")
    assert hub.starts == [0, n_kept]
    assert [blob.read_bytes() for blob in hub.blobs()] == [GGUF.read_bytes()]


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_cut_connection_is_resumed_at_once_and_by_a_later_load(hub, takes_ranges):
    hub.takes_ranges = takes_ranges
    hub.sent = lambda body: body[: 10_000 if len(hub.starts) < 3 else 0]
    assert "are kept, so run the command again" in hub.cli("pull", "o/quants:Q8_0", status=1)[1]
    hub.sent = lambda body: body
    hub.python("-c", "import pyggml.formats; pyggml.formats.open_model('o/quants:Q8_0')")
    assert set(hub.starts) == ({0, 10_000, 20_000} if takes_ranges else {0})
    assert [blob.read_bytes() for blob in hub.blobs()] == [GGUF.read_bytes()]


def test_wrong_bytes_are_never_kept(hub):
    hub.sent = lambda body: body[:-1] + bytes([body[-1] ^ 1])
    assert "wrong checksum" in hub.cli("pull", "o/quants", status=1)[1]
    assert not hub.blobs()


def test_an_unsupported_model_is_refused_before_its_weights(hub, tmp_path):
    weights = {"token_embd.weight": np.zeros((1024, 1024), np.float32)}
    hub.repos["odd"] = {"m.gguf": write_gguf(tmp_path / "m.gguf", {"general.architecture": "rwkv9"}, weights)}
    hub.sent = lambda body: body[: 100_000 if len(hub.starts) == 1 else 0]
    assert "o/odd/m.gguf: this is a GGUF model of the architecture 'rwkv9'" in hub.cli("pull", "o/odd", status=1)[1]
    assert not hub.blobs()
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "rwkv9"}))
    hub.repos["odder"] = {"config.json": tmp_path / "config.json", "model.safetensors": GGUF}
    assert "'rwkv9', which is not supported" in hub.cli("pull", "o/odder", status=1)[1]
    assert hub.starts == [0]
