"""Streams in an event loop, and a prompt's progress."""

import asyncio
import subprocess
import sys
import threading

import pytest

import pyggml as gg
from pyggml.runtime.llm import LLM
from pyggml.text import Text
from tests.formats.files import REFERENCE
from tests.runtime.engine.test_scheduler import GREEDY, assert_idle_without_leaks
from tests.runtime.reference import assert_greedy, model, random_tokens

PATIENCE = 60


@pytest.fixture
def llm():
    with gg.LLM(model("llama"), n_threads=1, n_ctx=2048, n_ubatch=64, draft=False) as llm:
        yield llm
    assert not [thread for thread in threading.enumerate() if thread.name.startswith(("pyggml-drive", "pyggml-enc"))]


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def read(stream):
    return "".join([piece async for piece in stream])


class Gate:
    """Holds the thread that calls it until it is opened, which only a loop that still runs can do."""

    def __init__(self):
        self.reached = threading.Event()
        self.opened = threading.Event()

    def __call__(self, ids=None, logits=None):
        self.reached.set()
        assert self.opened.wait(PATIENCE)
        return logits


def test_text_and_events_are_those_of_a_plain_call(llm):
    expected = llm.generate("Hello", max_tokens=12, **GREEDY)

    async def main():
        assert await read(llm.stream("Hello", max_tokens=12, **GREEDY)) == expected.text
        async with llm.stream("Hello", max_tokens=12, **GREEDY) as stream:
            *pieces, done = [event async for event in stream.events()]
        assert "".join(piece.text for piece in pieces if isinstance(piece, Text)) == expected.text
        assert done.token_ids == expected.token_ids
        assert "".join(llm.stream("Hello", max_tokens=12, **GREEDY)) == expected.text  # as in a notebook

    run(main())


def test_hundreds_of_streams_share_batches_with_threads_and_need_three_threads(llm, passes):
    prompts = [random_tokens(5, seed) for seed in range(300)]
    n_threads = []

    async def answer(prompt):
        stream = llm.stream(prompt, max_tokens=4, **GREEDY)
        await read(stream)
        n_threads.append(sum(thread.name.startswith("pyggml-enc") for thread in threading.enumerate()))
        return stream.completion

    async def main():
        plain = asyncio.to_thread(llm.generate, prompts[0], max_tokens=30, **GREEDY)
        return await asyncio.gather(plain, *map(answer, prompts))

    plain, *answers = run(main())
    assert_greedy("llama", prompts[0], plain.token_ids)
    for i in (0, 150, 299):
        assert_greedy("llama", prompts[i], answers[i].token_ids)
    assert {done.completion_tokens for done in answers} == {4}
    assert max(n_threads) <= 2
    assert max(map(len, passes)) > 8
    assert_idle_without_leaks(llm)


def test_the_loop_runs_while_a_prompt_is_encoded_and_later_changes_do_not_count(llm, monkeypatch):
    gate = Gate()
    encode = LLM.encode
    monkeypatch.setattr(LLM, "encode", lambda *arguments, **options: gate() or encode(*arguments, **options))

    async def main():
        prompt = [5, 6, 7]
        stream = llm.stream(prompt, max_tokens=2)
        prompt.append(8)
        await until(gate.reached.is_set)
        assert (stream.is_ready, stream.completion, stream.prompt_progress) == (False, None, None)
        gate.opened.set()
        await read(stream)
        assert stream.completion.prompt_tokens == 3

    run(main())


def test_a_cancelled_task_need_not_wait_for_the_step_and_its_request_ends(llm):
    gate = Gate()

    async def main():
        stream = llm.stream("Hello", logits_processors=[gate], **GREEDY)
        task = asyncio.create_task(read(stream))
        await until(gate.reached.is_set)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        gate.opened.set()
        await until(lambda: stream.completion)
        assert stream.completion.finish_reason == "cancelled"

    run(main())
    assert_idle_without_leaks(llm)


@pytest.mark.parametrize("of_events", [False, True])
def test_leaving_the_loop_or_the_block_cancels(llm, of_events):
    async def main():
        stream = llm.stream("Hello", **GREEDY)
        async for _ in stream.events() if of_events else stream:
            break
        await until(lambda: stream.completion)
        async with llm.stream("Hello", **GREEDY) as other:
            await anext(other.events() if of_events else other)
        assert stream.completion.finish_reason == other.completion.finish_reason == "cancelled"

    run(main())
    assert_idle_without_leaks(llm)


def test_errors_reach_only_their_own_reader(llm):
    def failing(ids, logits):
        raise KeyError("mine")

    async def main():
        streams = [llm.stream([1] * 5000), llm.stream("a", logits_processors=[failing]), llm.stream("a", max_tokens=3)]
        results = await asyncio.gather(*map(read, streams), return_exceptions=True)
        assert list(map(type, results)) == [gg.ContextFullError, KeyError, str]
        with pytest.raises(TypeError, match="no option 'warmth'"):
            async with llm.stream("a", warmth=1):
                pytest.fail("the block was entered")

    run(main())


def test_closing_the_llm_ends_all_readers(llm):
    async def main():
        streams = [llm.stream(random_tokens(5, seed), **GREEDY) for seed in range(20)]
        readers = asyncio.gather(*map(read, streams))
        await until(lambda: llm.n_running)
        llm.close()
        await readers
        assert {stream.completion.finish_reason for stream in streams} == {"cancelled"}

    run(main())


LEFT_RUNNING = """
import asyncio, sys, pyggml
llm = pyggml.LLM(sys.argv[1])
async def read():
    async for _ in llm.stream([5] * 200, ignore_eos=True):
        pass
loop = asyncio.new_event_loop()
tasks = [loop.create_task(read()) for _ in range(50)]
loop.run_until_complete(asyncio.sleep(0.05))
"""


@pytest.mark.slow
def test_a_program_may_end_with_streams_under_way():
    command = [sys.executable, "-c", LEFT_RUNNING, REFERENCE / "llama"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("way", ["generate", "async", "async callback"])
def test_progress_comes_in_the_caller_s_thread_for_each_step_of_a_prompt(llm, way):
    seen = []

    def note(progress):
        assert threading.current_thread() is threading.main_thread()
        seen.append(progress[:2])

    async def note_later(progress):
        note(progress)

    async def main(options):
        await read(llm.stream(prompt, **options))

    prompt = random_tokens(150, 0)
    for _ in range(2):  # the second time it is cached
        options = {"max_tokens": 3, "on_progress": note_later if way == "async callback" else note}
        llm.generate(prompt, **options) if way == "generate" else run(main(options))
    assert seen == [(64, 150), (128, 150), (150, 150), (150, 150)]


def test_a_progress_callback_that_raises_cancels_the_request(llm, passes):
    with pytest.raises(ZeroDivisionError):
        llm.generate(random_tokens(150, 0), on_progress=lambda progress: 1 / 0)
    assert passes == [[64]]
    assert_idle_without_leaks(llm)
    with pytest.raises(TypeError, match="should be a function"):
        llm.generate("a", on_progress=True)
