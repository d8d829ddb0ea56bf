"""Lend a model to a request. It is loaded on first use, and unloaded only while nobody holds it.

A load has a thread of its own, and three steps: open the model, which tells its size; wait for room; read the weights.
Loads that need others to go are served in order. The first names its victims, and new requests for those wait behind
it, so that no busy model can keep it out for good.
"""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from pyggml.api import ApiError
from pyggml.errors import Error
from pyggml.server.registry.loading import Engine, prepare_grammars, warm_up
from pyggml.server.registry.room import Room
from pyggml.system.memory import give_back_memory
from pyggml.system.sharing import Cores

_LOOK_SECONDS = 0.1  # between a waiter's looks at its client, and at the free memory
_MAX_SWEEPS = 3
_SWITCH_SECONDS = 0.0002  # for the GIL. A step takes it back dozens of times, and Python's 5 ms each would add up.
_USUAL_SWITCH_SECONDS = sys.getswitchinterval()

_LOG = logging.getLogger("pyggml.server")


@dataclass
class Load:
    """One try at loading a model, as its waiters see it."""

    error: ApiError | None = None


@dataclass(eq=False)
class Slot:
    """A model's place. `open` gives the model with no weight read, and the bytes that it will take."""

    name: str
    open: Callable[[], tuple[Engine, int]]
    engine: Engine | None = None
    load: Load | None = None
    n_bytes: int = 0
    n_users: int = 0  # the requests that hold it, or wait for its load
    last_used: datetime | None = None
    turn: int = 0  # orders the last uses, whatever the clock does


class Lender:
    """Keeps the loaded models within a `Room`. With `cores`, those that are busy take turns at them."""

    def __init__(self, room: Room, cores: Cores | None) -> None:
        self._room = room
        self._cores = cores
        # Loads take no turns: packing one large weight from a slow disk would hold the cores for seconds.
        self._cores_for_loads = Cores(n_at_once=sys.maxsize)
        self._changed = threading.Condition()
        self._tenants: list[Slot] = []  # loaded, or reading their weights
        self._queue: list[Slot] = []  # opened, and waiting for room
        self._victims: list[Slot] = []  # of the first in the queue
        self._is_unloading = False
        self._loaders: set[threading.Thread] = set()
        self._n_uses = 0
        self._is_closed = False

    def add_loaded(self, slot: Slot) -> None:
        """For a model that somebody else has loaded."""
        self._tenants.append(slot)

    @contextlib.contextmanager
    def lend(self, slot: Slot, has_left: Callable[[], bool]) -> Iterator[None]:
        """Inside the block, `slot.engine` is there and stays. The wait for it ends if the client `has_left`."""
        with self._changed:
            self._wait_until(lambda: slot not in self._victims, has_left)
            slot.n_users += 1
        try:
            self._wait_for_engine(slot, has_left)
            with self._at_the_cores(slot):
                yield
        finally:
            with self._changed:
                slot.n_users -= 1
                self._note_use(slot)
                self._changed.notify_all()

    def unload(self, slot: Slot) -> None:
        """Does nothing while somebody holds the model or waits for it."""
        with self._changed:
            self._changed.wait_for(lambda: not self._is_unloading)
            if not slot.engine or _is_busy(slot):
                return
            self._tenants = [tenant for tenant in self._tenants if tenant is not slot]
            engines = self._taken_from([slot])
        self._free(engines)
        _LOG.info("unloaded %s, as a request asked", slot.name)

    def close(self) -> None:
        """Ends all requests and loads."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            engines = [slot.engine for slot in self._tenants if slot.engine]
            loaders = list(self._loaders)
        for engine in engines:
            engine.close()
        self._cores_for_loads.close()
        for loader in loaders:
            loader.join()

    def _wait_for_engine(self, slot: Slot, has_left: Callable[[], bool]) -> None:
        with self._changed:
            self._check_open()
            self._note_use(slot)
            if slot.engine:
                return
            load = slot.load or self._start_load(slot)
            self._wait_until(lambda: slot.load is not load, has_left)
            if error := load.error:
                raise ApiError(error.status, str(error), code="model_load_failed")

    def _wait_until(self, is_so: Callable[[], bool], has_left: Callable[[], bool]) -> None:
        self._check_open()
        while not is_so():
            if has_left():
                raise ApiError(400, "the client has left")
            self._changed.wait(_LOOK_SECONDS)
            self._check_open()

    def _check_open(self) -> None:
        if self._is_closed:
            raise ApiError(503, "the server is shutting down")

    def _note_use(self, slot: Slot) -> None:
        self._n_uses += 1
        slot.turn = self._n_uses
        slot.last_used = datetime.now(UTC)

    def _at_the_cores(self, slot: Slot) -> contextlib.AbstractContextManager[None]:
        return self._cores.used_by(slot) if self._cores else contextlib.nullcontext()

    def _start_load(self, slot: Slot) -> Load:
        load = Load()
        loader = threading.Thread(target=self._load, args=(slot, load), name="pyggml-load", daemon=True)
        loader.start()
        slot.load = load
        self._loaders.add(loader)
        sys.setswitchinterval(_SWITCH_SECONDS)
        return load

    # The rest runs in a load's thread.

    def _load(self, slot: Slot, load: Load) -> None:
        try:
            with self._cores_for_loads.used_by(slot):
                self._bring_in(slot)
        except BaseException as error:  # such as a library's panic, which must not leave the waiters waiting
            load.error = self._explained(slot, error)
        if load.error:
            give_back_memory()
        with self._changed:
            if slot.load is load:
                self._end_load(slot)
            self._loaders.remove(threading.current_thread())
            if not self._loaders:
                sys.setswitchinterval(_USUAL_SWITCH_SECONDS)

    def _bring_in(self, slot: Slot) -> None:
        engine, n_bytes = slot.open()
        with contextlib.ExitStack() as unless_loaded:
            unless_loaded.callback(engine.close)
            if not self._make_room(slot, n_bytes):
                return
            started = time.monotonic()
            warm_up(engine)
            if not any(other.n_users for other in self._tenants if other is not slot):
                prepare_grammars(engine)
            with self._changed:
                self._check_open()
                slot.engine = engine
                self._end_load(slot)
            unless_loaded.pop_all()
        _LOG.info("loaded %s in %.1f s, with %.2f GB set aside", slot.name, time.monotonic() - started, n_bytes / 1e9)

    def _end_load(self, slot: Slot) -> None:
        slot.load = None
        if slot.engine is None and slot in self._tenants:
            self._tenants.remove(slot)
        self._changed.notify_all()

    def _make_room(self, slot: Slot, n_bytes: int) -> bool:
        """Makes the slot a tenant, unless all who wanted it leave first. Then the load has ended."""
        with self._changed:
            victims = self._wait_for_idle_victims(slot, n_bytes)
            if victims is None:
                self._end_load(slot)
                return False
            slot.n_bytes = n_bytes
            self._tenants = [*(tenant for tenant in self._tenants if tenant not in victims), slot]
            if not victims:
                return True
            engines = self._taken_from(victims)
        self._free(engines)
        _LOG.info("unloaded %s to make room for %s", ", ".join(victim.name for victim in victims), slot.name)
        return True

    def _taken_from(self, victims: list[Slot]) -> list[Engine]:
        """Call it with the lock, and then `_free` without."""
        self._is_unloading = True
        engines = [victim.engine for victim in victims if victim.engine]
        for victim in victims:
            victim.engine = None
        return engines

    def _free(self, engines: list[Engine]) -> None:
        try:
            _unload(engines)
        finally:
            with self._changed:
                self._is_unloading = False
                self._changed.notify_all()

    def _wait_for_idle_victims(self, slot: Slot, n_bytes: int) -> list[Slot] | None:
        self._queue.append(slot)
        try:
            while slot.n_users:
                self._check_open()
                idle_first = sorted(self._tenants, key=lambda tenant: (_is_busy(tenant), tenant.turn))
                victims = self._room.to_unload(n_bytes, idle_first)
                is_first = self._queue[0] is slot
                if is_first:
                    self._victims = victims
                may_go = is_first or not victims
                if may_go and not self._is_unloading and not any(map(_is_busy, victims)):
                    return victims
                self._changed.wait(_LOOK_SECONDS)
            return None
        finally:
            if self._queue[0] is slot:
                self._victims = []
            self._queue.remove(slot)
            self._changed.notify_all()

    def _explained(self, slot: Slot, error: BaseException) -> ApiError:
        """A new error, since the traceback of the old one holds the model."""
        if self._is_closed:
            return ApiError(503, "the server is shutting down")
        if isinstance(error, ApiError):
            return ApiError(error.status, str(error))
        is_expected = isinstance(error, Error | ValueError | OSError | MemoryError)
        cause = str(error) if is_expected else "the server's log has the cause"
        _LOG.error("%s could not be loaded: %s", slot.name, str(error), exc_info=not is_expected)
        return ApiError(500, f"{slot.name} could not be loaded: {cause}")


def _unload(engines: list[Engine]) -> None:
    """Empties the list. A request that has just ended may refer to its model for a moment more."""
    tokenizers = [weakref.ref(engine.tokenizer) for engine in engines]  # whatever holds a model holds this
    while engines:
        engines.pop().close()
    for _ in range(_MAX_SWEEPS):
        give_back_memory()
        if all(tokenizer() is None for tokenizer in tokenizers):
            return
        time.sleep(_LOOK_SECONDS)


def _is_busy(slot: Slot) -> bool:
    return bool(slot.n_users or slot.load)
