"""Loading on first use, unloading what is idle, and waiting for what is not."""

import gc
import shutil
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import pyggml as gg
from pyggml.api import ApiError
from pyggml.server.registry import Loader, Registry, Room, lending, room
from tests.server.registry.serving import BERT, GEMMA, LLAMA, lend, loaded, registry_of, until, use


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@pytest.fixture
def gate(monkeypatch):
    """Loads stop before they read the weights, until it is set. `gate.engines` are those that came."""
    gate = threading.Event()
    gate.engines = []
    warm_up = lending.warm_up

    def held_up(engine):
        gate.engines.append(engine)
        assert gate.wait(60)
        warm_up(engine)

    monkeypatch.setattr(lending, "warm_up", held_up)
    yield gate
    gate.set()


def slot_of(registry, name):
    return next(slot for slot in registry._slots.values() if slot.name == name)


def bytes_of(source):
    registry = registry_of(source)
    return slot_of(registry, use(registry, "any")).n_bytes


def test_the_least_recently_used_goes():
    registry = registry_of(LLAMA, GEMMA, BERT, max_models=2)
    assert loaded(registry) == set()
    for name in ("llama", "gemma3", "llama", "bert"):
        use(registry, name)
    assert loaded(registry) == {"llama", "bert"}


def test_an_idle_model_goes_before_an_older_one_that_is_held():
    registry = registry_of(LLAMA, GEMMA, BERT, max_models=2)
    with lend(registry, "llama"):
        use(registry, "gemma3")
        use(registry, "bert")
        assert loaded(registry) == {"llama", "bert"}


def test_a_budget_or_the_free_memory_forces_swaps(monkeypatch):
    both = bytes_of(LLAMA) + bytes_of(GEMMA)
    for max_bytes, expected in ((both, {"llama", "gemma3"}), (both - 1, {"gemma3"})):
        registry = registry_of(LLAMA, GEMMA, max_bytes=max_bytes)
        use(registry, "llama")
        use(registry, "gemma3")
        assert loaded(registry) == expected

    monkeypatch.setattr(room, "own_memory", lambda: 0)
    registry = registry_of(LLAMA, GEMMA)
    use(registry, "llama")
    monkeypatch.setattr(room, "available_memory", lambda: 1000)  # too little for either, which then runs alone
    use(registry, "gemma3")
    assert loaded(registry) == {"gemma3"}


def test_a_small_model_is_spared_if_a_large_one_has_to_go_anyway():
    small = lending.Slot("small", None, n_bytes=10)
    large = lending.Slot("large", None, n_bytes=80)
    assert Room(max_bytes=100).to_unload(85, [small, large]) == [large]
    assert Room(max_bytes=100).to_unload(20, [small, large]) == [small]
    assert Room(max_bytes=100).to_unload(95, [small, large]) == [small, large]


def test_a_model_that_can_never_fit_is_refused_at_the_start():
    with pytest.raises(gg.Error, match=r"--models-memory allows .* llama needs"):
        registry_of(LLAMA, GEMMA, max_bytes=1000)


def test_a_context_is_as_long_whatever_else_is_loaded(monkeypatch):
    registry = Registry.of_named([LLAMA, GEMMA], [], Loader(llm={"n_threads": 1}), Room(max_models=1))
    with lend(registry, "llama") as (_, llm):
        n_ctx = llm.context.n_ctx
    use(registry, "gemma3")
    monkeypatch.setattr("pyggml.runtime.model.available_memory", lambda: 1)
    with lend(registry, "llama") as (_, llm):
        assert llm.context.n_ctx == n_ctx


def test_a_held_model_stays_and_new_requests_for_it_wait_behind_the_swap(pool):
    registry = registry_of(LLAMA, GEMMA, max_models=1)
    order = []

    def note(name):
        with lend(registry, name):
            order.append(name)

    with lend(registry, "llama") as (_, llm):
        first = pool.submit(note, "gemma3")
        until(lambda: registry._lender._victims)
        second = pool.submit(note, "llama")
        assert llm.generate("a", max_tokens=20, ignore_eos=True).completion_tokens == 20
        assert (order, loaded(registry)) == ([], {"llama"})
    first.result()
    second.result()
    assert order == ["gemma3", "llama"]


def test_nothing_is_unloaded_for_a_client_that_has_left(pool):
    registry = registry_of(LLAMA, GEMMA, max_models=1)
    left = threading.Event()
    with lend(registry, "llama"):
        waiter = pool.submit(lend(registry, "gemma3", left.is_set).__enter__)
        until(lambda: registry._lender._victims)
        left.set()
        with pytest.raises(ApiError, match="left"):
            waiter.result()
        use(registry, "llama")
    assert loaded(registry) == {"llama"}


def test_requests_share_one_load_and_other_models_run_meanwhile(pool, gate):
    registry = registry_of(LLAMA, GEMMA)
    gate.set()
    use(registry, "gemma3")
    gate.clear()
    waiters = [pool.submit(use, registry, "llama") for _ in range(4)]
    until(lambda: slot_of(registry, "llama").n_users == 4 and len(gate.engines) == 2)
    with lend(registry, "gemma3") as (_, llm):
        assert llm.generate("a", max_tokens=3, ignore_eos=True).completion_tokens == 3
    gate.set()
    assert [waiter.result() for waiter in waiters] == ["llama"] * 4
    assert len(gate.engines) == 2
    until(lambda: sys.getswitchinterval() == pytest.approx(0.005))  # Python's default


def test_a_failed_load_unloads_nothing_and_can_be_tried_again(tmp_path):
    folder = shutil.copytree(LLAMA, tmp_path / "copy")
    registry = registry_of(str(folder), GEMMA, max_models=1)
    use(registry, "gemma3")
    folder.rename(tmp_path / "away")
    with pytest.raises(ApiError, match="copy could not be loaded: there is no file or folder") as refusal:
        use(registry, "copy")
    assert (refusal.value.status, loaded(registry)) == (500, {"gemma3"})
    (tmp_path / "away").rename(folder)
    assert use(registry, "copy") == "copy"


def test_a_load_that_fails_in_its_weights_gives_its_room_back(monkeypatch):
    def out_of_memory(engine):
        raise MemoryError("cannot allocate 9 GiB")

    registry = registry_of(LLAMA, GEMMA, BERT, max_models=2)
    use(registry, "gemma3")
    with monkeypatch.context() as patch, pytest.raises(ApiError, match="9 GiB"):  # noqa: PT012
        patch.setattr(lending, "warm_up", out_of_memory)
        use(registry, "llama")
    use(registry, "bert")
    assert loaded(registry) == {"gemma3", "bert"}


def test_closing_ends_a_load_and_tells_its_waiters(pool, gate):
    registry = registry_of(LLAMA, GEMMA)
    waiter = pool.submit(use, registry, "llama")
    until(lambda: gate.engines)
    closing = pool.submit(registry.close)
    with pytest.raises(ApiError, match="shutting down"):
        waiter.result()
    gate.set()
    closing.result()
    assert loaded(registry) == set()
    with pytest.raises(gg.Error, match="closed"):
        gate.engines[0].generate("a")


def test_nothing_of_an_unloaded_model_stays_alive():
    registry = registry_of(LLAMA, GEMMA, max_models=1)
    with lend(registry, "llama") as (_, llm):
        llm.chat([{"role": "user", "content": "a"}], max_tokens=4, json_schema={"type": "integer"})
        parts = [llm, llm.model, llm.model.network, llm.tokenizer, llm.tokenizer.vocabulary, llm.context]
        references = [weakref.ref(part) for part in parts]
    del llm, parts
    gc.disable()  # the registry must not count on a collection that comes by itself
    try:
        use(registry, "gemma3")
    finally:
        gc.enable()
    assert [reference() for reference in references] == [None] * 6


def test_a_prompt_on_disk_outlasts_a_swap(tmp_path):
    loader = Loader(llm={"n_ctx": 2048, "n_threads": 1, "prompt_cache": tmp_path})
    registry = Registry.of_named([LLAMA, GEMMA], [], loader, Room(max_models=1))
    prompt = [4 + index % 300 for index in range(1200)]
    answers = []
    for name in ("llama", "gemma3", "llama"):
        with lend(registry, name) as (_, llm):
            answers.append(llm.generate(prompt, max_tokens=3, temperature=0))
    registry.close()
    first, other, again = answers
    assert (first.cached_tokens, other.cached_tokens) == (0, 0)
    assert again.cached_tokens >= 1024
    assert again.token_ids == first.token_ids
