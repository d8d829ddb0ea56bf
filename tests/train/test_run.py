"""A run's arithmetic, its folder, and what happens when it is stopped."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import pyggml as gg
from pyggml.train import output
from pyggml.train.adapter import CONFIG, WEIGHTS, Adapter
from pyggml.train.learner import Learner
from pyggml.train.output import CHECKPOINT, RECORD
from tests.formats.files import REFERENCE, checkpoint_copy
from tests.text.chats import TEMPLATES

DATA = Path(__file__).parents[1] / "data"
MODEL = REFERENCE / "qwen2"
ROWS = [{"text": f"{word} and {word * (1 + n % 3)}"} for n, word in enumerate(["a", "be", "the", "in", "to", "of"])]
OPTIONS = {"rank": 1, "epochs": 2, "batch_size": 2, "held_out": 1, "learning_rate": 1e-2, "n_threads": 1}


@pytest.fixture(scope="module")
def model():
    return gg.load(MODEL)


@pytest.fixture(scope="module")
def whole(model, tmp_path_factory):
    """A run of six steps that nothing disturbed."""
    return gg.finetune(model, ROWS, tmp_path_factory.mktemp("whole"), **OPTIONS)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def stopped(model, folder, step, rows=ROWS, **changes):
    def press_ctrl_c(progress):
        if progress.step == step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gg.finetune(model, rows, folder, on_progress=press_ctrl_c, **OPTIONS | changes)


def mean_loss(model, text):
    """By the runtime that will serve the adapter."""
    ids = [*model.tokenizer.encode(text), model.tokenizer.vocabulary.named["eos"]]
    logits = model.context(n_ctx=64, type_k="f32", type_v="f32").decode(ids, n_logits=None).astype(np.float64)
    return np.mean(np.log(np.exp(logits[:-1]).sum(1)) - logits[np.arange(len(ids) - 1), ids[1:]])


def test_the_losses_are_those_of_the_base_and_of_the_loaded_adapter(model, tmp_path):
    text = ROWS[2]["text"]
    result = gg.finetune(MODEL, ROWS, tmp_path / "new/a", **OPTIONS | {"held_out": [{"text": text}], "epochs": 4})
    assert result.held_out_losses[0] == pytest.approx(mean_loss(model, text), rel=1e-3)
    assert result.held_out_losses[12] == pytest.approx(mean_loss(gg.load(MODEL, lora=result.path), text), rel=1e-3)
    assert result.held_out_losses[12] < result.held_out_losses[0] - 0.5
    assert sorted(files_in(result.path)) == [CONFIG, WEIGHTS, RECORD]


def test_steps_are_clipped_adamw_on_the_mean_over_tokens(model, tmp_path):
    options = {"batch_size": 6, "held_out": 0, "epochs": 4, "weight_decay": 0.5, "max_grad_norm": 0.3}
    result = gg.finetune(model, ROWS, tmp_path, **OPTIONS | options)

    adapter = Adapter(model, rank=1)
    learner = Learner(adapter)
    rows = [[*model.tokenizer.encode(row["text"]), model.tokenizer.vocabulary.named["eos"]] for row in ROWS]
    n_counted = sum(len(ids) - 1 for ids in rows)
    m = v = 0
    for t, rate in enumerate([0.01, 0.0075, 0.005, 0.0025], 1):
        learner.gradients[:] = 0
        loss = sum(learner.add_gradients(ids, [True] * len(ids), 1.0) for ids in rows) / n_counted
        assert result.losses[t - 1] == pytest.approx(loss, rel=1e-4)
        g = learner.gradients.astype(np.float64) / n_counted
        assert np.linalg.norm(g) > 0.3
        g *= 0.3 / np.linalg.norm(g)
        m = 0.9 * m + 0.1 * g
        v = 0.999 * v + 0.001 * g * g
        change = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        adapter.values[:] = adapter.values * (1 - rate * 0.5) - rate * change
    for name, array in load_file(tmp_path / WEIGHTS).items():
        np.testing.assert_allclose(array.ravel(), adapter.values[adapter.slices[name]], atol=2e-4)


def test_the_first_step_is_as_long_as_the_learning_rate(model, tmp_path):
    """B starts at zero, and Adam's first step is the rate times the gradient's sign."""
    gg.finetune(model, ROWS, tmp_path, **OPTIONS | {"batch_size": 6, "held_out": 0, "epochs": 1})
    longest = max(np.abs(array).max() for name, array in load_file(tmp_path / WEIGHTS).items() if "lora_B" in name)
    assert longest == pytest.approx(OPTIONS["learning_rate"], rel=1e-6)


@pytest.mark.parametrize("step", [0, 2, 6])
def test_a_stopped_run_goes_on_to_the_same_bits(model, whole, tmp_path, step):
    stopped(model, tmp_path, step)
    steps = []
    options = OPTIONS | {"n_threads": 2, "on_progress": lambda progress: steps.append(progress.step)}
    gg.finetune(model, ROWS, tmp_path, **options)
    assert steps == list(range(step, 7))
    assert files_in(tmp_path) == files_in(whole.path)


@pytest.mark.parametrize("n_renames", range(4))
def test_a_run_that_is_stopped_while_it_replaces_an_adapter_mixes_nothing(
    model, whole, tmp_path, monkeypatch, n_renames
):
    gg.finetune(model, ROWS, tmp_path, **OPTIONS | {"alpha": 1, "epochs": 1})
    renames = iter(range(n_renames))
    rename = Path.replace

    def stop(*arguments):
        raise KeyboardInterrupt

    def limited(path, target):
        return stop() if target.name != CHECKPOINT and next(renames, None) is None else rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", limited)
        patch.setattr(output.Output, "_tidy", stop)
        with pytest.raises(KeyboardInterrupt):
            gg.finetune(model, ROWS, tmp_path, force=True, **OPTIONS)
    assert (tmp_path / CONFIG).exists() == (n_renames == 3)
    gg.finetune(model, ROWS, tmp_path, force=True, **OPTIONS)
    assert files_in(tmp_path) == files_in(whole.path)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="no SIGKILL")
@pytest.mark.parametrize("where", ["pyggml.train.loop.Loop._update", "os.fsync"])
def test_a_killed_run_goes_on_to_the_same_bits(model, whole, tmp_path, where):
    script = f"""
import itertools, os, pyggml.train.loop
real, calls = {where}, itertools.count()
{where} = lambda *given: os.kill(os.getpid(), 9) if next(calls) == 3 else real(*given)
pyggml.finetune({str(MODEL)!r}, {ROWS}, {str(tmp_path)!r}, checkpoint_seconds=0, **{OPTIONS})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    steps = []
    gg.finetune(model, ROWS, tmp_path, on_progress=lambda progress: steps.append(progress.step), **OPTIONS)
    assert steps[0] == 3
    assert files_in(tmp_path) == files_in(whole.path)


def test_a_run_keeps_its_tokens_when_the_template_writes_another_date(tmp_path):
    model = gg.load(MODEL)
    model.tokenizer.chat_template = "{{ strftime_now('%f') }}" + TEMPLATES["no tools"]
    rows = [{"prompt": "a", "completion": "b"}] * 3
    stopped(model, tmp_path / "a", 1, rows)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    first, second = (gg.finetune(model, rows, tmp_path / name, **OPTIONS) for name in "ab")
    assert first.losses == second.losses


def test_the_stored_files_of_version_1_open(model, whole, tmp_path):
    shutil.copy(DATA / "training-v1.checkpoint", tmp_path / CHECKPOINT)
    steps = []
    result = gg.finetune(model, ROWS, tmp_path, on_progress=lambda progress: steps.append(progress.step), **OPTIONS)
    assert steps[0] == 2
    assert result.losses == pytest.approx(whole.losses, rel=1e-2)  # it may come from another CPU
    assert gg.finetune(model, ROWS, shutil.copytree(DATA / "adapter-v1", tmp_path / "done"), **OPTIONS).was_done


@pytest.mark.parametrize("force", [False, True])
def test_the_same_call_after_the_end_is_done(model, whole, force):
    again = gg.finetune(model, ROWS, whole.path, force=force, on_progress=pytest.fail, **OPTIONS)
    assert again.was_done
    assert (again.losses, again.held_out_losses) == (whole.losses, whole.held_out_losses)


@pytest.mark.parametrize("is_finished", [False, True])
def test_a_change_is_named_and_replaces_nothing_unasked(model, whole, tmp_path, is_finished):
    folder = tmp_path / "adapter"
    shutil.copytree(whole.path, folder) if is_finished else stopped(model, folder, 2)
    before = files_in(folder)
    other = checkpoint_copy(tmp_path, "qwen2")
    data = bytearray((other / "model.safetensors").read_bytes())
    data[-1000] ^= 1
    (other / "model.safetensors").write_bytes(data)
    for base, rows, changes, words in [
        (other, ROWS, {}, "the model"),
        (MODEL, ROWS, {"quantize": "q8_0"}, r"the weights' types \(-q\)"),
        (model, ROWS[::-1], {}, "the input"),
        (model, ROWS, {"held_out": 2}, "the held-out rows"),
        (model, ROWS, {"seed": 4}, r"--seed \(0 then, 4 now\)"),
    ]:
        with pytest.raises(ValueError, match=f"differs in {words}; .*--force"):
            gg.finetune(base, rows, folder, **OPTIONS | changes)
    assert files_in(folder) == before
    assert gg.finetune(model, ROWS, folder, force=True, **OPTIONS | {"seed": 4}).losses != whole.losses


def test_force_replaces_only_an_adapter(model, tmp_path):
    base = checkpoint_copy(tmp_path, "qwen2")
    rows = tmp_path / "rows" / RECORD
    rows.parent.mkdir()
    rows.write_text("\n".join(map(json.dumps, ROWS)))
    before = files_in(base), files_in(rows.parent)
    for target, words in [(base, "other files"), (rows.parent, "holds the input"), (rows, "is a file")]:
        with pytest.raises(ValueError, match=words):
            gg.finetune(base, rows, target, force=True, **OPTIONS)
    assert (files_in(base), files_in(rows.parent)) == before


def test_a_damaged_or_later_checkpoint_is_named(model, tmp_path):
    save_file({}, tmp_path / CHECKPOINT, {"pyggml": '{"version": 2}'})
    with pytest.raises(gg.Error, match="a later pyggml"):
        gg.finetune(model, ROWS, tmp_path, **OPTIONS)
    (tmp_path / CHECKPOINT).write_bytes((DATA / "training-v1.checkpoint").read_bytes()[:-9])
    with pytest.raises(gg.Error, match="damaged"):
        gg.finetune(model, ROWS, tmp_path, **OPTIONS)
    assert gg.finetune(model, ROWS, tmp_path, force=True, **OPTIONS).losses


@pytest.mark.skipif(sys.platform == "win32", reason="no locks")
def test_two_runs_cannot_share_a_folder(model, tmp_path):
    def second_run(progress):
        gg.finetune(model, ROWS, tmp_path, force=True, **OPTIONS)

    with pytest.raises(gg.Error, match="another run is writing"):
        gg.finetune(model, ROWS, tmp_path, on_progress=second_run, **OPTIONS)


@pytest.mark.parametrize("bad", ["loss", "gradient"])
def test_what_is_not_finite_stops_the_run_and_keeps_the_last_good_adapter(model, tmp_path, monkeypatch, bad):
    stopped(model, tmp_path / "good", 2)
    good = load_file(tmp_path / "good" / CHECKPOINT)["values"]
    add = Learner.add_gradients

    def spoiled(learner, *arguments):
        learner.gradients[0] = np.inf if bad == "gradient" else 0
        return add(learner, *arguments) * (np.nan if bad == "loss" else 1)

    stopped(model, tmp_path / "a", 3)
    monkeypatch.setattr(Learner, "add_gradients", spoiled)
    for _ in range(2):
        with pytest.raises(gg.Error, match=f"the {bad} is .* after step 3.*from after step 2"):
            gg.finetune(model, ROWS, tmp_path / "a", **OPTIONS)
    kept = load_file(tmp_path / "a" / WEIGHTS)
    for name, part in Adapter(model, rank=1).slices.items():
        np.testing.assert_array_equal(kept[name].ravel(), good[part])


@pytest.mark.parametrize("epochs", [1, 5])
def test_a_wild_learning_rate_leaves_an_adapter_that_works(model, tmp_path, epochs):
    with pytest.raises(gg.Error, match="lower --learning-rate"):
        gg.finetune(model, ROWS[:1], tmp_path, epochs=epochs, learning_rate=1e30)
    assert np.isfinite(mean_loss(gg.load(MODEL, lora=tmp_path), "a b"))


def test_bad_rows_leave_no_folder(model, tmp_path):
    with pytest.raises(ValueError, match="row 7"):
        gg.finetune(model, [*ROWS, {}], tmp_path / "a")
    with pytest.raises(gg.ModelError, match="no chat template"):
        gg.finetune(model, [{"prompt": "a", "completion": "b"}], tmp_path / "a")
    assert files_in(tmp_path) == {}
