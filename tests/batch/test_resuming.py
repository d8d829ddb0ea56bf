"""A job keeps a result only for the same request and model, and never ends well without an answer."""

import json
import os
import shutil
import sys
import threading

import numpy as np
import pytest

from pyggml.text import isolated
from tests.batch.test_batch import MODEL, TEMPLATE, ids, results, row, run
from tests.formats.files import REFERENCE
from tests.runtime import encoders
from tests.runtime.reference import expected
from tests.server.test_lost_helpers import kill_helpers

DATA = REFERENCE.parent
CHAT = row(9, "/v1/chat/completions", messages=[{"role": "user", "content": "Hello"}], max_tokens=2)
REQUESTS = (DATA / "batch-requests.jsonl").read_text().splitlines()


def refused(folder, lines=None, *options, model=MODEL):
    """What the job says, which must not even remove the output's last, torn line."""
    output = folder / "out.jsonl"
    before = output.read_bytes() + b'{"id": "batch_'
    output.write_bytes(before)
    said = run(folder, lines, *options, model=model, status=1)
    assert output.read_bytes() == before
    output.write_bytes(before.removesuffix(b'{"id": "batch_'))
    return said


def statuses(folder):
    return {result["custom_id"]: result["response"]["status_code"] for result in results(folder)}


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"prompt": "Number 2"}, {"max_tokens": 5}, {"seed": 1}])
def test_an_answer_to_another_request_stops_the_job(tmp_path, change):
    run(tmp_path, [row(1)])
    assert 'another request with the custom_id "1"' in refused(tmp_path, [row(0), row(1, **change)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "part"),
    [
        (["-q", "q8_0"], "--quantize"),
        (["-ctk", "f32"], "-ctk"),
        (["--lora", str(REFERENCE / "lora-llama")], "--lora"),
        (["--chat-template", TEMPLATE], "template"),
        (["--reasoning-format", "none"], "--reasoning-format"),
    ],
)
def test_options_that_change_answers_stop_the_job_whatever_the_ids(tmp_path, options, part):
    run(tmp_path, [row(0)], model=REFERENCE / "llama")
    assert f"(not the same {part})" in refused(tmp_path, [row(1)], *options, model=REFERENCE / "llama")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "file"),
    [(MODEL, "model.safetensors"), (MODEL, "tokenizer.json"), (encoders.FOLDER / "bert", "model.safetensors")],
)
def test_one_changed_byte_makes_another_model_and_another_name_does_not(tmp_path, model, file):
    line = row(0) if model == MODEL else row(0, "/v1/embeddings", input="a")
    run(tmp_path, [line], model=model)
    copy = shutil.copytree(model, tmp_path / "moved")
    assert "1 were there already" in run(tmp_path, model=copy)
    data = bytearray((copy / file).read_bytes())
    if file.endswith(".json"):
        data += b"\n"
    else:
        data[-4] ^= 1
    (copy / file).write_bytes(data)
    assert "not the same files" in refused(tmp_path, model=copy)


def test_a_request_saved_differently_and_options_for_speed_keep_the_results(tmp_path):
    run(tmp_path, [row(0), CHAT, "not JSON", row(1, stream=True)], "--chat-template", TEMPLATE)
    before = (tmp_path / "out.jsonl").read_bytes()
    resaved = [json.dumps(json.loads(line), sort_keys=True, separators=(",", ":")) for line in (CHAT, row(0))]
    options = "--chat-template", TEMPLATE, "-t", "1", "-c", "64", "-np", "2", "--no-draft", "-ctk", "F16"
    said = run(tmp_path, [*resaved, "not JSON", row(1, stream=True)], *options)
    assert "4 were there already; of all 4, 2 are errors" in said
    assert (tmp_path / "out.jsonl").read_bytes() == before


@pytest.mark.slow
def test_mended_rows_lose_their_errors_and_the_output_keeps_its_link_and_mode(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "out.jsonl").symlink_to(tmp_path / "real")
    run(tmp_path, [row(0), row(1)[:-1], row(2, temperature="hot")])
    answer = next(result for result in results(tmp_path) if not result["error"])
    run(tmp_path, [row(0), row(1), row(2)])
    assert (ids(tmp_path), results(tmp_path)[0]) == ([0, 1, 2], answer)
    assert set(statuses(tmp_path).values()) == {200}
    assert (tmp_path / "out.jsonl").is_symlink()
    assert sys.platform == "win32" or (tmp_path / "real").stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it sends signals")
def test_a_failure_of_ours_ends_with_status_1_and_is_tried_again(tmp_path, monkeypatch):
    # Only the row's own job counts, since the main thread studies the template meanwhile.
    kill_helpers(monkeypatch, "SIGKILL", isolated.MAX_ATTEMPTS, naming=b"Hello")
    assert "tries them again" in run(tmp_path, [row(0), CHAT], "--chat-template", TEMPLATE, status=1)
    assert statuses(tmp_path) == {"0": 200, "9": 500}
    run(tmp_path, None, "--chat-template", TEMPLATE)
    assert (ids(tmp_path), statuses(tmp_path)) == ([0, 9], {"0": 200, "9": 200})


@pytest.mark.slow
def test_rows_that_were_cut_off_are_counted_and_get_more_room_from_a_larger_context(tmp_path):
    lines = [row(0), row(1, max_tokens=40), row(2, prompt=[5] * 50), row(3, "/tokenize", content="a")]
    for _ in range(2):
        said = run(tmp_path, lines, "-c", "32")
        assert "1 are errors and 2 were cut off" in said
        assert "1 stopped at the end of the context, 32 tokens" in said
    assert "0 are errors and 3 were cut off" in run(tmp_path, lines, "-c", "0")
    bodies = {result["custom_id"]: result["response"]["body"] for result in results(tmp_path)}
    assert [bodies[id]["usage"]["completion_tokens"] for id in "012"] == [4, 40, 4]


@pytest.mark.slow
def test_a_short_row_gets_phi3s_short_rope_and_a_context_that_chooses_the_long_one_stops_the_job(tmp_path):
    model = shutil.copytree(REFERENCE / "phi3", tmp_path / "phi3")
    config = json.loads((model / "config.json").read_text())
    config["max_position_embeddings"] = 16384
    # These short factors change nothing, so transformers' logits of the plain model are the right ones.
    factors = {"short_factor": [1.0] * 16, "long_factor": [8.0] * 16, "attention_factor": 1.0}
    config["rope_parameters"] |= {"rope_type": "longrope", **factors}
    (model / "config.json").write_text(json.dumps(config))
    tokens, logits = expected("phi3")
    run(tmp_path, [row(0, prompt=list(map(int, tokens)), echo=True, logprobs=0, max_tokens=0)], model=model)
    (choice,) = results(tmp_path)[0]["response"]["body"]["choices"]
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    want = logprobs[np.arange(len(tokens) - 1), tokens[1:]]
    np.testing.assert_allclose(choice["logprobs"]["token_logprobs"][1:], want, atol=0.02)
    assert "not the same -c" in refused(tmp_path, None, "-c", "8192", model=model)
    (tmp_path / "out.jsonl").unlink()
    run(tmp_path, None, "-c", "8192", model=model)
    (choice,) = results(tmp_path)[0]["response"]["body"]["choices"]
    assert np.abs(choice["logprobs"]["token_logprobs"][1:] - want).max() > 0.2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([f"[{row(0)}, {row(1)}]"], "holds a JSON array"),
        (["\ufeff[", f"{row(0)},", row(1), "]"], "holds a JSON array"),
        (['{"requests": [', f"{row(0)},", row(1), "]}"], "holds a JSON array"),
        (["[]"], "holds a JSON array"),
        (["", " "], "no usable row: it is empty"),
        (["id,prompt", "1,Hello"], "no usable row: in line 1, the row is not JSON"),
        (json.dumps(json.loads(row(0)), indent=1).splitlines(), "put each request on one line"),
        (['{"custom_id": "a", "prompt": "Hello"}'], "url should be one of"),
    ],
)
def test_an_input_with_no_usable_row_is_refused_and_makes_no_output(tmp_path, lines, message):
    assert message in run(tmp_path, lines, status=1)
    assert not (tmp_path / "out.jsonl").exists()


def test_a_job_whose_every_row_fails_ends_with_status_1_each_time(tmp_path):
    for _ in range(2):
        assert "no row could be answered" in run(tmp_path, [row(0, "/v1/embeddings", input="a")], status=1)
    assert statuses(tmp_path) == {"0": 404}


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="it needs a named pipe")
def test_an_input_from_a_pipe_is_checked_and_run(tmp_path):
    run(tmp_path, [row(0)])
    pipe = tmp_path / "in.jsonl"
    pipe.unlink()
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_text, args=(f"{row(0)}\n{row(1)}",), daemon=True).start()
    assert "wrote 1 rows" in run(tmp_path)
    assert ids(tmp_path) == [0, 1]


@pytest.mark.parametrize("version", [1, 2])
def test_a_half_done_output_of_each_version_goes_on(tmp_path, version):
    stored = (DATA / f"batch-v{version}.jsonl").read_bytes()
    (tmp_path / "out.jsonl").write_bytes(stored + stored[:40])
    assert "4 were there already" in run(tmp_path, [*REQUESTS, row(5)], "--chat-template", TEMPLATE)
    assert (tmp_path / "out.jsonl").read_bytes().startswith(stored)
    assert [result["custom_id"] for result in results(tmp_path)[4:]] == ["5"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Hello", "Hello there, you", "its prompt had 10 tokens"),
        ("Number one", "N", "its prompt had 8 tokens"),
        ('"max_tokens": 4', '"max_tokens": 3', "longer than max_tokens"),
        ('"n": 2', '"n": 3', "it has 2 choices"),
        ("/v1/completions", "/v1/embeddings", "no answer of /v1/embeddings"),
    ],
)
def test_version_1_is_checked_by_what_its_bodies_tell(tmp_path, old, new, message):
    shutil.copy(DATA / "batch-v1.jsonl", tmp_path / "out.jsonl")
    assert message in refused(tmp_path, [line.replace(old, new) for line in REQUESTS], "--chat-template", TEMPLATE)


def test_version_1_from_another_model_and_a_later_version_are_refused(tmp_path):
    shutil.copy(DATA / "batch-v1.jsonl", tmp_path / "out.jsonl")
    assert "from another model, 'qwen2'" in refused(tmp_path, REQUESTS, model=REFERENCE / "llama")
    (tmp_path / "out.jsonl").write_text('{"pyggml": {"version": 3}}\n')
    assert "a later pyggml" in refused(tmp_path)


def test_a_killed_helper_that_version_1_blamed_on_the_request_is_tried_again(tmp_path):
    error = {"message": "the chat template failed: it is over the limit of 5 seconds or 512 MiB"}
    result = {"id": "batch_req_1", "custom_id": "9", "response": {"status_code": 400, "body": {}}, "error": error}
    (tmp_path / "out.jsonl").write_text(json.dumps(result))
    run(tmp_path, [CHAT], "--chat-template", TEMPLATE)
    assert [result["error"] for result in results(tmp_path)] == [None]
