"""`pyggml list` and `rm`, on a scratch cache."""

import contextlib
import hashlib
import io
import json
import os

import numpy as np
import pytest
import typer

from pyggml.cli.models import rm
from pyggml.formats import open_model
from pyggml.formats.stores.hub_cache import keep_listing
from pyggml.formats.stores.listing import stored_models
from tests.formats.files import GEMMA_MTP, REFERENCE, write_gguf

GGUF = (REFERENCE / "llama/model.gguf").read_bytes()
OTHER = (REFERENCE / "qwen3/model.gguf").read_bytes()
CHECKPOINT = {path.name: path.read_bytes() for path in (REFERENCE / "llama").iterdir() if path.suffix != ".gguf"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("pyggml.formats.stores.hub.list_files", lambda *arguments: pytest.fail("the hub was asked"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    return tmp_path / "hub"


@pytest.fixture
def put(cache):
    """Adds a commit's files as huggingface_hub does. `absent` are those that it has on the hub only."""

    def put(name, files, commit="a", absent=()):
        root = cache / f"models--o--{name}"
        snapshot = root / "snapshots" / (commit * 40)
        for file, data in files.items():
            blob = root / "blobs" / hashlib.sha256(data).hexdigest()
            for path in (blob, snapshot / file, root / "refs/main"):
                path.parent.mkdir(parents=True, exist_ok=True)
            blob.write_bytes(data)
            (snapshot / file).symlink_to(os.path.relpath(blob, (snapshot / file).parent))
        (root / "refs/main").write_text(snapshot.name)
        keep_listing(snapshot, [*files, *absent])
        return snapshot

    return put


def put_in_ollama(store, name, data):
    digest = hashlib.sha256(data).hexdigest()
    layers = [{"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}]
    manifest = store / "manifests/registry.ollama.ai/library" / name / "latest"
    for path, content in (
        (store / f"blobs/sha256-{digest}", data),
        (manifest, json.dumps({"layers": layers}).encode()),
    ):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return manifest


def sources():
    return [model.source for model in stored_models()]


def tree(folder):
    return {path: path.lstat().st_size for path in folder.rglob("*") if not path.is_dir()}


def test_each_model_is_listed_in_a_spelling_that_loads_it(cli, put, tmp_path):
    assert cli("list").stdout == ""
    names = ["m-Q8_0.gguf", "m-UD-Q4_K_M.gguf", "F16/m.F16.gguf", "small-Q4_0.gguf", "big-Q4_0.gguf"]
    put("quants", dict.fromkeys(names, GGUF))
    put("quants", {"m-Q8_0.gguf": OTHER}, commit="b")
    put("both", CHECKPOINT | {"model.gguf": GGUF})
    put_in_ollama(tmp_path / "ollama", "tiny", GGUF)
    tags = ["big-Q4_0", "F16", "Q8_0", "small-Q4_0", "UD-Q4_K_M"]
    assert sources() == ["o/both", "o/both:model", *(f"o/quants:{tag}" for tag in tags), "ollama:tiny:latest"]
    for model in stored_models():
        files = open_model(model.source)
        assert model.path == (files.folder or files.paths[0])
    assert {model.source: model.n_bytes for model in stored_models()}["o/quants:Q8_0"] == len(OTHER)
    lines = cli("list").stdout.splitlines()[1:]
    assert [line.split()[0] for line in lines] == sources()
    assert f"{len(GGUF) / 1024:,.1f} KiB" in lines[1]


def test_what_cannot_be_run_is_passed_over(cli, put, cache, tmp_path):
    odd = write_gguf(tmp_path / "odd.gguf", {"general.architecture": "rwkv9"}, {"w": np.zeros(8, np.float32)})
    put("good", {"m-Q8_0.gguf": GGUF})
    for number, files in enumerate(
        [
            {"m.gguf": GGUF[:-100]},
            {"m.gguf": GGUF[:300]},
            {"m.gguf": b""},
            {"m.gguf": odd.read_bytes()},
            {"m-00001-of-00002.gguf": GGUF},
            {"m.gguf": (REFERENCE / "lora-llama/adapter.gguf").read_bytes()},
            {"m.gguf": (REFERENCE / GEMMA_MTP / "assistant.gguf").read_bytes()},
            {"m.gguf": (REFERENCE / "../reference-models-3/gemma3-vision/mmproj.gguf").read_bytes()},
            CHECKPOINT | {"model.safetensors": CHECKPOINT["model.safetensors"][:-100]},
            CHECKPOINT | {"config.json": b"[{"},
            CHECKPOINT | {"config.json": b'{"model_type": "rwkv9"}'},
        ]
    ):
        put(f"bad{number}", files)
    put("partial", {name: data for name, data in CHECKPOINT.items() if name != "tokenizer.json"}, absent=CHECKPOINT)
    (put("dangling", {"m.gguf": GGUF}) / "m.gguf").resolve().unlink()
    (put("circle", {"README.md": b""}) / "m.gguf").symlink_to("m.gguf")
    (put("refs", {"README.md": b""}).parents[1] / "refs/main").write_bytes(b"\0\xff/..")
    put("\x1b[2Jname", {"m.gguf": GGUF})
    (cache / "models--o--file").touch()
    put_in_ollama(tmp_path / "ollama", "\x1b[2J\nname", GGUF)
    put_in_ollama(tmp_path / "ollama", "cut", GGUF[:-100])
    put_in_ollama(tmp_path / "ollama", "torn", GGUF).write_text("{")
    assert [line.split()[0] for line in cli("list").stdout.splitlines()] == ["MODEL", "o/good:Q8_0"]


def test_a_tag_removes_its_versions_and_nothing_else(cli, put, cache):
    put("m", {"m-Q8_0.gguf": GGUF + b"old", "m-Q4_0.gguf": OTHER, "m-twin-F16.gguf": OTHER, "mmproj.gguf": b"t"})
    put("m", {"m-Q8_0.gguf": GGUF}, commit="b")
    put("fork", {"m-Q8_0.gguf": GGUF}, commit="b")
    before = tree(cache)
    said = cli("rm", "o/m:q8_0", "--yes").stderr
    gone = before.keys() - tree(cache).keys()
    assert sorted(before[path] for path in gone if path.parent.name == "blobs") == [len(GGUF), len(GGUF) + 3]
    assert f"{(2 * len(GGUF) + 3) / 1024:,.1f} KiB  m-Q8_0.gguf" in said
    assert (len(gone), "mmproj.gguf" in said.partition("These stay")[2]) == (4, True)
    assert "freed 0 B" in cli("rm", "o/m:F16", "-y").stderr  # another file has the same blob
    assert sources() == ["o/fork:Q8_0", "o/m:Q4_0"]
    cli("rm", "o/m", "-y")
    assert (sources(), (cache / "models--o--m").exists()) == (["o/fork:Q8_0"], False)


def test_a_bare_id_takes_no_other_model_unless_all_are_asked_for(cli, put):
    put("m", CHECKPOINT | {"m-Q8_0.gguf": GGUF, "m-Q4_0.gguf": OTHER})
    cli("rm", "o/m", "-y")
    assert "o/m:Q4_0, o/m:Q8_0" in cli("rm", "o/m", "-y", status=1).stderr
    assert sources() == ["o/m:Q4_0", "o/m:Q8_0"]
    cli("rm", "o/m", "--all", "-y")
    assert sources() == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rm", "o/m"], "no terminal"),
        (["rm", "o/m:Q4_K_M", "-y"], "is not in the hub's cache"),  # though `run` would take the similar file
        (["rm", "o/m:Q2_K", "-y"], "no Q2_K file"),
        (["rm", "o/m:UD-Q4_K_M", "-y", "--all"], "leave out"),
        (["rm", "O/M", "-y"], "did you mean o/m"),
        (["rm", "ollama:tiny", "-y"], "`ollama rm tiny`"),
        (["rm", "tiny:latest", "-y"], "`ollama rm`"),
        (["rm", "hub/models--o--m", "-y"], "local path"),
        (["pull", "ollama:tiny"], "`ollama pull tiny`"),
        (["pull", "hub"], "local path"),
    ],
)
def test_a_refusal_changes_nothing(cli, put, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    put("m", {"m-UD-Q4_K_M.gguf": GGUF}, absent=["m-Q4_K_M.gguf"])
    put_in_ollama(tmp_path / "ollama", "tiny", GGUF)
    before = tree(tmp_path)
    assert message in cli(*arguments, status=1).stderr
    assert tree(tmp_path) == before


@pytest.mark.parametrize(("typed", "left"), [("y\n", 0), ("\n", 1), ("no\n", 1), ("", 1)])
def test_on_a_terminal_only_a_yes_removes(put, monkeypatch, capsys, typed, left):
    put("m", {"m.gguf": GGUF})
    keyboard = io.StringIO(typed)
    keyboard.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", keyboard)
    with contextlib.suppress(typer.Exit):
        rm("o/m")
    assert (len(sources()), "[y/N]" in capsys.readouterr().err) == (left, True)


def test_a_damaged_repository_is_removed_and_no_link_is_followed_out_of_it(cli, put, cache, tmp_path):
    (tmp_path / "mine.gguf").write_bytes(GGUF)
    snapshot = put("m", {"m-Q8_0.gguf": OTHER, "\x1b[2J\n.txt": b"x"})
    (snapshot / "m-Q8_0.gguf").resolve().unlink()
    (snapshot / "m-Q4_0.gguf").symlink_to(tmp_path / "mine.gguf")
    (snapshot / "outside").symlink_to(tmp_path)
    (snapshot.parents[1] / "blobs/abc.incomplete").write_bytes(bytes(100))
    for source in ("o/m:Q8_0", "o/m:Q4_0"):
        assert "freed 0 B" in cli("rm", source, "-y").stderr
    said = cli("rm", "o/m", "-y").stderr
    assert ("freed 101 B" in said, "\x1b" in said) == (True, False)
    assert list(tree(tmp_path)) == [tmp_path / "mine.gguf"]


def test_a_blob_that_repositories_share_goes_with_the_last_of_them(cli, put, cache):
    shared = pytest.importorskip("huggingface_hub.utils._shared_blobs", reason="older versions share none")
    for name in ("m", "fork"):
        blob = (put(name, {"m-Q8_0.gguf": GGUF, "README.md": b""}) / "m-Q8_0.gguf").resolve()
        shared.publish_blob_to_shared_store(blob_path=blob, xet_hash="c" * 64, cache_dir=cache, expected_size=len(GGUF))
    assert "freed 0 B" in cli("rm", "o/m", "-y").stderr
    assert sources() == ["o/fork:Q8_0"]
    assert f"freed {len(GGUF) / 1024:,.1f} KiB" in cli("rm", "o/fork:Q8_0", "-y").stderr
    assert len(GGUF) not in tree(cache).values()
