"""The prompt cache on disk: what one LLM has computed, a later one finds, and nothing else."""

import json
import logging
import shutil
import stat
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import pyggml as gg
from pyggml.kv.disk import folder as folder_module
from tests.formats.files import GRANITE_HYBRID, REFERENCE, THIRD_SET
from tests.models import variants
from tests.runtime.reference import EXACT, changed, model, random_tokens

PROMPT = random_tokens(700, 0)
ASK = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 3}
RECURRENT = ["qwen3.5", GRANITE_HYBRID, THIRD_SET + "lfm3", THIRD_SET + "qwen3.5-mtp"]  # lfm3 has windows too
OF_CELLS = ["llama", "gemma3", "gemma4", "deepseek-v3", THIRD_SET + "glm4-moe"]
VERSION_1 = Path(__file__).parents[1] / "data" / "prompt-cache-v1"


def opened(source, folder, **options):
    source = model(source) if isinstance(source, str) else source
    return gg.LLM(source, prompt_cache=folder, **{"n_ctx": 2048, "n_ubatch": 200} | EXACT | options)


def answer(source, folder, prompt=PROMPT, **options):
    with opened(source, folder, **options) as llm:
        return llm.generate(prompt, **ASK)


def assert_same(got, want):
    assert got.token_ids == want.token_ids
    assert [entry.logprob for entry in got.logprobs] == pytest.approx([e.logprob for e in want.logprobs], abs=2e-3)


def entries(folder, kind="rows"):
    """The oldest last: a prompt's first segment comes first."""
    return sorted(folder.glob(f"*.{kind}.npz"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.mark.parametrize("name", OF_CELLS + RECURRENT)
def test_a_later_llm_starts_from_the_disk(name, tmp_path):
    first = answer(name, tmp_path)
    again = answer(name, tmp_path, flash_attn=False, n_ubatch=64)
    assert (first.cached_tokens, again.cached_tokens) == (0, 699)
    assert_same(again, first)

    next_turn = PROMPT[:-5] + random_tokens(400, 1)
    done = answer(name, tmp_path, next_turn)
    assert done.cached_tokens == (692 if name in RECURRENT else 695)
    assert_same(done, answer(name, None, next_turn))
    assert answer(name, tmp_path, next_turn).cached_tokens == len(next_turn) - 1


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3.5"])
def test_prompts_that_part_share_their_start(name, tmp_path):
    answer(name, tmp_path)
    second, third = (PROMPT[:400] + random_tokens(300, seed) for seed in (1, 2))
    assert answer(name, tmp_path, second).cached_tokens == (0 if name in RECURRENT else 400)
    done = answer(name, tmp_path, third)
    assert done.cached_tokens == 400  # recurrent layers have a state there by now
    assert_same(done, answer(name, None, third))
    assert len(entries(tmp_path)) == 1 + 3 * 2


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3.5"])
def test_the_disk_adds_to_what_memory_has_while_others_run(name, tmp_path):
    want = answer(name, tmp_path)
    other = random_tokens(30, 3)
    with opened(name, tmp_path, n_ctx=800, n_seq_max=2) as llm:
        llm.generate(random_tokens(250, 4), max_tokens=1)  # which has to give way
        llm.generate(PROMPT[:100], max_tokens=1)
        beside, done, twin = llm.generate_batch([other, PROMPT, PROMPT], **ASK)
    assert (done.cached_tokens, twin.cached_tokens) == (699, 699)
    assert_same(done, want)
    assert_same(twin, want)
    assert_same(beside, answer(name, None, other))


def test_windows_that_were_dropped_are_never_assumed(tmp_path):
    options = {"n_ubatch": 16, "n_seq_max": 1}
    want = answer("gemma3", tmp_path, **options)
    assert answer("gemma3", tmp_path, **options).cached_tokens == 699
    shorter = answer("gemma3", tmp_path, PROMPT[:400], **options)
    assert shorter.cached_tokens == 256
    assert_same(shorter, answer("gemma3", None, PROMPT[:400]))
    whole = answer("gemma3", tmp_path, swa_full=True)
    assert whole.cached_tokens == 0
    assert_same(whole, want)
    assert answer("gemma3", tmp_path, swa_full=True).cached_tokens == 699


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_a_cancelled_prompt_leaves_what_it_had_computed(name, tmp_path):
    def cancel(progress):
        if progress.n_done >= 400:
            stream.close()

    with opened(name, tmp_path) as llm:
        stream = llm.stream(PROMPT, on_progress=cancel, **ASK)
        list(stream)
    done = answer(name, tmp_path)
    assert 400 <= done.cached_tokens < 699
    assert_same(done, answer(name, None))


def with_one_byte_changed(tmp_path):
    path = Path(shutil.copy(REFERENCE / "llama" / "model.gguf", tmp_path / "copy.gguf"))
    assert answer(gg.load(path), tmp_path).cached_tokens == 699  # the same weights, wherever they lie
    data = bytearray(path.read_bytes())
    data[data.index(model("llama").weights["blk.0.attn_k.weight"].raw().tobytes()) + 300] ^= 1
    path.write_bytes(data)
    edited = gg.load(path)
    assert edited.fingerprint == model("llama").fingerprint
    return edited, {}


@pytest.mark.parametrize(
    "other",
    [
        with_one_byte_changed,
        lambda _: (gg.load(REFERENCE / "llama" / "model.gguf", lora=REFERENCE / "lora-llama"), {}),
        lambda _: (gg.load(REFERENCE / "llama" / "model.gguf", quantize="q8_0"), {}),
        lambda _: (changed("llama", {"llama.rope.freq_base": 5000.0}), {}),
        lambda _: ("llama", {"type_k": "bf16"}),
        lambda _: ("llama", {"type_v": "f16"}),
        lambda _: ("llama", {"hooks": {"l_out-0": lambda x: x * 2}}),
    ],
    ids=["weights", "adapter", "quantized", "rope", "type_k", "type_v", "hooks"],
)
def test_an_entry_serves_only_what_computed_it(other, tmp_path):
    want = answer("llama", tmp_path)
    source, options = other(tmp_path)
    assert answer(source, tmp_path, **options).cached_tokens == 0
    assert_same(answer("llama", tmp_path), want)


def test_nothing_is_written_under_hooks_or_interventions(tmp_path):
    answer("llama", tmp_path, hooks={"l_out-0": lambda x: x * 2})
    with opened("llama", tmp_path) as llm, llm.intervene({"l_out-0": lambda values, rows: values * 2}):
        llm.generate(PROMPT, max_tokens=2)
    assert entries(tmp_path) == []


def test_long_and_short_rope_factors_do_not_mix(tmp_path):
    checkpoint, _ = variants.checkpoint(tmp_path, "phi3-long")
    config = json.loads((checkpoint / "config.json").read_text())
    config |= {"original_max_position_embeddings": 600, "max_position_embeddings": 2048}
    (checkpoint / "config.json").write_text(json.dumps(config))
    phi = gg.load(checkpoint)
    prompt = [token % phi.n_vocab for token in PROMPT]
    want = answer(phi, tmp_path, prompt, n_ctx=None)
    assert answer(phi, tmp_path, prompt[:500], n_ctx=None).cached_tokens == 0
    again = answer(phi, tmp_path, prompt, n_ctx=None)
    assert again.cached_tokens == 699
    assert_same(again, want)


@pytest.mark.parametrize("name", ["qwen3.5-vision", "gemma3-vision"])
def test_a_picture_is_known_by_its_content(name, tmp_path):
    def chat(seed):
        picture = np.random.default_rng(seed).integers(0, 256, (96, 128, 3), np.uint8)
        parts = [{"type": "image", "image": picture}, {"type": "text", "text": "What is this? " * 40}]
        return [{"role": "user", "content": parts}]

    want = answer(THIRD_SET + name, tmp_path, chat(0))
    again = answer(THIRD_SET + name, tmp_path, chat(0))
    assert again.cached_tokens == again.prompt_tokens - 1
    assert_same(again, want)
    assert answer(THIRD_SET + name, tmp_path, chat(1)).cached_tokens == 0


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[int(at * len(data))] ^= 0x10
    path.write_bytes(data)


DAMAGE = {
    "flipped": lambda path, others: flip(path, 0.6),
    "cut": lambda path, others: path.write_bytes(path.read_bytes()[:-1000]),
    "empty": lambda path, others: path.write_bytes(b""),
    "zeros": lambda path, others: path.write_bytes(bytes(path.stat().st_size)),
    "another": lambda path, others: shutil.copy(others[0], path),
    "folder": lambda path, others: (path.unlink(), path.mkdir()),
    "gone": lambda path, others: path.unlink(),
}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_segment_is_computed_again(how, tmp_path):
    want = answer("llama", tmp_path)
    first, second, _ = entries(tmp_path)
    DAMAGE[how](second, [first])
    done = answer("llama", tmp_path)
    assert done.cached_tokens == 256
    assert_same(done, want)
    assert answer("llama", tmp_path).cached_tokens == (256 if how == "folder" else 699)


def test_no_flipped_bit_changes_an_answer(tmp_path):
    want = answer(THIRD_SET + "lfm3", tmp_path / "good")
    random = np.random.default_rng(0)
    for trial in range(20):
        folder = shutil.copytree(tmp_path / "good", tmp_path / str(trial))
        for path in random.choice(sorted(folder.iterdir()), 2):
            flip(path, random.choice([random.random() ** 8, 1 - random.random() ** 8 - 1e-9, random.random()]))
        assert_same(answer(THIRD_SET + "lfm3", folder), want)


def test_the_least_recently_used_go_from_their_ends_and_other_files_stay(tmp_path):
    (tmp_path / "notes.npz").write_bytes(bytes(1 << 20))
    second, third = random_tokens(700, 1), random_tokens(300, 2)
    answer("llama", tmp_path)
    answer("llama", tmp_path, second)
    limit = sum(path.stat().st_size for path in tmp_path.glob("pyggml*")) + 1000
    answer("llama", tmp_path)
    answer("llama", tmp_path, third, prompt_cache_bytes=limit)
    assert sum(path.stat().st_size for path in tmp_path.glob("pyggml*")) <= limit
    assert [answer("llama", tmp_path, prompt).cached_tokens for prompt in (PROMPT, third, second)] == [699, 299, 256]
    assert (tmp_path / "notes.npz").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="it has no modes")
def test_only_the_owner_can_read_it_and_short_prompts_leave_no_text(tmp_path):
    folder = tmp_path / "new" / "cache"
    answer("qwen3.5", folder, PROMPT[:255])
    assert entries(folder) == []
    answer("qwen3.5", folder)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}


def test_an_answer_never_waits_for_the_disk(tmp_path, monkeypatch):
    may_write, savez = threading.Event(), np.savez
    monkeypatch.setattr(np, "savez", lambda *file, **arrays: may_write.wait(60) and savez(*file, **arrays))
    monkeypatch.setattr(folder_module, "MAX_PENDING_BYTES", 1000)
    with opened("llama", tmp_path) as llm:
        assert llm.generate(PROMPT, **ASK).completion_tokens == 4
        assert entries(tmp_path) == []
        may_write.set()
    assert len(entries(tmp_path)) == 1  # and no more was held in memory for it


def test_a_full_disk_is_reported_once_and_harms_no_answer(tmp_path, monkeypatch, caplog):
    def fail(file, **arrays):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", fail)
    with caplog.at_level(logging.WARNING, "pyggml"):
        assert_same(answer("llama", tmp_path), answer("llama", None))
    assert ["No space left" in record.message for record in caplog.records] == [True]
    assert list(tmp_path.iterdir()) == []


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(gg.Error, match="it is a file; name a folder"):
        opened("llama", tmp_path / "file")


@pytest.mark.slow
def test_two_processes_share_a_folder_and_need_not_close(tmp_path):
    script = f"""
import pyggml as gg
llm = gg.LLM({str(REFERENCE / "llama" / "model.gguf")!r}, prompt_cache={str(tmp_path)!r}, **{EXACT})
for seed in range(5, 15):
    llm.generate({PROMPT} + [seed] * 300, max_tokens=1)
"""
    processes = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(2)]
    assert [process.wait(120) for process in processes] == [0, 0]
    prompt = PROMPT + [14] * 300
    done = answer("llama", tmp_path, prompt)
    assert done.cached_tokens == 999
    assert_same(done, answer("llama", None, prompt))


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=lambda: threading.main_thread().join() or work()).start()",
        pytest.param(
            "multiprocessing.get_context('fork').Process(target=work).start()",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="it forks"),
        ),
    ],
    ids=["after the main thread", "in a forked child"],
)
def test_it_is_read_and_written_by_work_that_the_main_thread_leaves_running(start, tmp_path):
    answer("llama", tmp_path, PROMPT[:300])
    script = f"""
import asyncio, multiprocessing, threading
import pyggml as gg
llm = gg.LLM({str(REFERENCE / "llama" / "model.gguf")!r}, prompt_cache={str(tmp_path)!r}, **{EXACT})
llm.generate([5], max_tokens=1)

async def ask():
    *_, done = [event async for event in llm.stream({PROMPT}, max_tokens=1).events()]
    print(done.cached_tokens)

def work():
    asyncio.run(ask())
    llm.close()

{start}
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.stdout == "300\n", result.stderr
    assert answer("llama", tmp_path).cached_tokens == 699


def test_version_1_opens(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "cache")
    options = {"type_k": "f16", "type_v": "f16"}
    done = answer(THIRD_SET + "lfm3", folder, PROMPT[:260], **options)
    assert done.cached_tokens == 259
    assert done.token_ids == answer(THIRD_SET + "lfm3", None, PROMPT[:260], **options).token_ids
