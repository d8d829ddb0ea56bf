"""The models on offer: one that is loaded already, several that are named, or all that are stored."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Self

from pyggml.api import ApiError, Ask
from pyggml.api.models import Header, Offer
from pyggml.errors import Error
from pyggml.formats.stores.listing import stored_models
from pyggml.formats.stores.snapshots import no_downloads
from pyggml.runtime import LLM
from pyggml.server.registry.lending import Lender, Slot
from pyggml.server.registry.loading import Engine, Loader, most_bytes
from pyggml.server.registry.names import matching, not_found
from pyggml.server.registry.room import Room
from pyggml.server.registry.sources import Source, loaded_source, named_source, stored_source
from pyggml.system.cores import default_threads
from pyggml.system.sharing import Cores
from pyggml.text import Tokenizer

_FRESH_SECONDS = 2.0  # for which a look at the stores will do, for a name that it had
_ROOM_TO_PACK = 1.1  # times the weights


class Registry:
    """A `Catalog` that also lends its models. Make one with `of_one`, `of_named` or `of_stored`."""

    def __init__(self, loader: Loader, room: Room, cores: Cores | None) -> None:
        self.only: Engine | None = None  # the model of `of_one`
        self._loader = loader
        self._room = room
        self._lender = Lender(room, cores)
        self._slots: dict[Source, Slot] = {}  # replaced whole, so that any thread may read it
        self._max_tokens: dict[Source, int] = {}
        self._follows_stores = False
        self._ever_listed: dict[str, Source] = {}  # by name; replaced whole too
        self._listed_at = 0.0
        self._listing = threading.Lock()

    @classmethod
    def of_one(cls, engine: Engine, name: str) -> Self:
        """A model that stays loaded."""
        registry = cls(Loader(), Room(), cores=None)
        source = loaded_source(engine, name)
        slot = Slot(name, lambda: (engine, 0), engine)
        registry.only = engine
        registry._slots = {source: slot}
        registry._max_tokens[source] = _max_tokens(engine)
        registry._lender.add_loaded(slot)
        return registry

    @classmethod
    def of_named(cls, given: Sequence[str], aliases: Sequence[str], loader: Loader, room: Room) -> Self:
        """Downloads and checks them all now. `aliases` has a name for each, or is empty."""
        registry = cls(loader, room, _cores_for(loader))
        sources = [named_source(text, alias, loader) for text, alias in itertools.zip_longest(given, aliases)]
        for first, second in itertools.combinations(sources, 2):
            if first.name == second.name:
                raise ValueError(
                    f"{first.given} and {second.given} would both be called {first.name}; "
                    "give an --alias of its own for each model, in their order"
                )
        for source in sources:
            engine, _ = registry._open(source)
            engine.close()
        registry._slots = {source: registry._slot_for(source) for source in sources}
        return registry

    @classmethod
    def of_stored(cls, loader: Loader, room: Room) -> Self:
        """What `pyggml list` shows at the time of a request."""
        registry = cls(loader, room, _cores_for(loader))
        registry._follows_stores = True
        return registry

    def offers(self) -> list[Offer]:
        """All models."""
        self._look_at_stores()
        return [self._offer(source, slot) for source, slot in self._slots.items()]

    def find(self, name: str) -> Offer:
        """The model that a request with this name gets."""
        return self._offer(*self._chosen(name, needs_encoder=False))

    def described(self, name: str) -> Offer:
        """The model of this name. Unlike a request, a lone model does not answer to any."""
        offer = self.find(name)
        if not matching(name, list(self._slots)):
            raise not_found(f"there is no model {name!r:.200}", list(self._slots))
        return offer

    def tokenizer(self, name: str) -> Tokenizer:
        """That of the model which `find` gives. No model is loaded for it."""
        source, slot = self._chosen(name, needs_encoder=False)
        engine = slot.engine
        return engine.tokenizer if engine else Tokenizer.load(source.local)

    def engines(self) -> dict[str, Engine | None]:
        """Each model that was on offer at the last look, if it is loaded. This never waits."""
        return {slot.name: slot.engine for slot in self._slots.values()}

    @contextlib.contextmanager
    def lend(self, ask: Ask, has_left: Callable[[], bool]) -> Iterator[tuple[str, Engine]]:
        """The model's own name and the model, which is loaded first if need be. Nothing is downloaded for it."""
        source, slot = self._chosen(ask.model, ask.needs_encoder)
        ask.check_model(source.name, self._header(source))
        with self._lender.lend(slot, has_left), no_downloads():
            assert slot.engine
            yield source.name, slot.engine

    def unload(self, ask: Ask) -> Offer:
        """Frees the memory of the request's model, unless it is in use or could not be loaded again."""
        source, slot = self._chosen(ask.model, ask.needs_encoder)
        if not self.only:
            self._lender.unload(slot)
        return self._offer(source, slot)

    def close(self) -> None:
        """Ends all requests and loads."""
        self._lender.close()

    def _chosen(self, name: str, needs_encoder: bool) -> tuple[Source, Slot]:
        is_fresh = time.monotonic() - self._listed_at < _FRESH_SECONDS
        if not (is_fresh and any(name == source.name for source in self._slots)):
            self._look_at_stores()
        slots = self._slots
        sources = list(slots)
        # A lone model answers to any name, but does not stand in for one that has been removed.
        if len(sources) == 1 and not matching(name, list(self._ever_listed.values())):
            found = sources
        elif name:
            found = matching(name, sources)
        else:
            suitable = (source for source in sources if self._suits(source, needs_encoder))
            found = list(itertools.islice(suitable, 2))
        if len(found) == 1:
            return found[0], slots[found[0]]
        if not name:
            raise not_found("the request names no model", sources, status=400 if found else 404)
        if found:
            raise not_found(f"{name!r:.200} fits several models", found)
        raise not_found(f"there is no model {name!r:.200}", sources)

    def _suits(self, source: Source, needs_encoder: bool) -> bool:
        try:
            return self._header(source).generates != needs_encoder
        except ApiError:
            return False

    def _look_at_stores(self) -> None:
        """A model whose files have changed is a new one. The old one is no longer lent, and goes when room is short."""
        if not self._follows_stores:
            return
        with self._listing:
            listed = [stored_source(stored) for stored in stored_models()]
            n_called = Counter(source.name for source in listed)
            known = {_identity(source): source for source in self._slots}
            slots = {}
            for source in listed:
                if n_called[source.name] > 1:  # in both stores
                    source.name = source.given
                kept = known.get(_identity(source), source)
                slots[kept] = self._slots.get(kept) or self._slot_for(kept)
            self._ever_listed = self._ever_listed | {source.name: source for source in slots}
            self._slots = slots
            self._listed_at = time.monotonic()

    def _offer(self, source: Source, slot: Slot) -> Offer:
        return Offer(
            source.name,
            source.n_bytes,
            source.modified,
            is_loaded=slot.engine is not None,
            last_used=slot.last_used,
            max_tokens=self._max_tokens.get(source),
            read_header=functools.partial(self._header, source),
        )

    def _header(self, source: Source) -> Header:
        try:
            return source.facts(self._loader).header
        except (Error, ValueError, OSError) as error:
            raise ApiError(500, f"{source.name} could not be loaded: {error}", code="model_load_failed") from None

    def _slot_for(self, source: Source) -> Slot:
        return Slot(source.name, functools.partial(self._open, source))

    def _open(self, source: Source) -> tuple[Engine, int]:
        """The model with no weight read, and the bytes that it will take."""
        facts = source.facts(self._loader)
        loader = self._loader
        if loader.repack is None:  # by the room that it will have, and not by what others leave free now
            loader = replace(loader, repack=bool(loader.quantize) or self._can_pack(facts.weight_bytes))
        engine: Engine
        with no_downloads():
            if facts.header.generates:
                engine = loader.open_llm(source.local, cache_budget=self._room.cache_budget(facts.weight_bytes))
                engine.model.name = source.name  # in messages, in place of a snapshot's hash
            else:
                engine = loader.open_encoder(source.local)
                engine.name = source.name
        engine.tokenizer.name = source.name

        n_bytes = most_bytes(engine, facts.weight_bytes)
        limit = self._room.max_bytes
        if limit and n_bytes > limit:
            engine.close()
            raise Error(
                f"--models-memory allows {limit / 1e6:,.0f} MB, and {source.name} needs {n_bytes / 1e6:,.0f} MB "
                "with its cache; raise the limit, or use a smaller -c or -q"
            )
        self._max_tokens[source] = _max_tokens(engine)
        return engine, n_bytes

    def _can_pack(self, weight_bytes: int) -> bool:
        """Otherwise the model runs alone, from its mapped file."""
        return _ROOM_TO_PACK * weight_bytes < self._room.capacity()


def _cores_for(loader: Loader) -> Cores:
    n_threads = loader.llm.get("n_threads") or default_threads()
    return Cores(n_at_once=max(default_threads() // n_threads, 1))


def _identity(source: Source) -> tuple[object, ...]:
    return source.name, source.local, source.modified


def _max_tokens(engine: Engine) -> int:
    return engine.max_length if isinstance(engine, LLM) else engine.max_tokens
