"""One model that answers rows, many at a time."""

from __future__ import annotations

import collections
import functools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, Self

import numpy as np

from pyggml.api import ROUTES, ApiError, Reply, Served, as_api_error, parse
from pyggml.api.pictures import has_pictures
from pyggml.batch.identity import Identity, identity_of, picture_identity_of
from pyggml.batch.rows import Json, read_row, request_digest, request_of, result_row
from pyggml.formats.stores.locate import Source
from pyggml.graph.types import Type
from pyggml.runtime import LLM, load
from pyggml.runtime.embed.encoder import Encoder, is_encoder
from pyggml.runtime.engine.scheduler import MAX_RUNNING
from pyggml.runtime.forward.run import Floats
from pyggml.text.tokens.framing import Tokens

IN_FLIGHT = 2 * MAX_RUNNING  # rows; those that wait take a place in the batch as soon as it is free
CHARACTERS_IN_FLIGHT = 128 << 20  # rows with photos are large


class Worker:
    """Answers lines of OpenAI's Batch format through the server's routes. A bad one gets an error row.

    `quantize`, `lora`, `mmproj` and `repack` are as for `load`, and other keywords go to `LLM`. Without
    `separate_reasoning`, a chat completion has its thought in the content.
    An embedding model takes only `quantize` and `n_threads`.
    For Ray Data's `map_batches`, a call adds a "result" column for the lines in `column`.
    """

    def __init__(
        self,
        source: Source,
        *,
        column: str = "text",
        name: str | None = None,
        chat_template: str | None = None,
        quantize: Type | str | None = None,
        lora: Source | None = None,
        mmproj: Source | Literal[False] | None = None,
        repack: bool | None = None,
        separate_reasoning: bool = True,
        **options: Any,
    ) -> None:
        self._settings = dict(
            options, source=source, quantize=quantize, lora=lora, separate_reasoning=separate_reasoning
        )
        self._engine: LLM | Encoder
        if is_encoder(source):
            if lora is not None:
                raise ValueError("an embedding model takes no adapter; leave out lora")
            self._engine = _SharedEncoder(source, quantize=quantize, n_threads=options.get("n_threads"))
            self.served = Served(self._engine, name or self._engine.name)
        else:
            model = load(source, quantize=quantize, lora=lora, mmproj=mmproj, repack=repack)
            if chat_template:
                model.tokenizer.chat_template = chat_template
            options = {"n_seq_max": 16, **options}
            self._engine = LLM(model, **options)
            self.served = Served(self._engine, name or model.name, separate_reasoning)
        self._column = column
        self._threads = ThreadPoolExecutor(IN_FLIGHT, "pyggml-row")

    @functools.cached_property
    def identity(self) -> Identity:
        """What decides the answers, beside the requests. Finding out reads the model's files."""
        return identity_of(self._engine, self._settings)

    def picture_identity(self, row: Json) -> Identity:
        """What else decides this row's answer, if it has pictures."""
        _, body = request_of(row)
        return picture_identity_of(self._engine) if has_pictures(body) else {}

    @property
    def max_length(self) -> int:
        """The tokens that one sequence may have."""
        return self.served.max_tokens

    def results(self, lines: Iterable[str]) -> Iterator[str]:
        """A result for each line, in the order in which they finish. It reads only a little ahead."""
        finished = queue.SimpleQueue[Future[str]]()
        sizes: dict[Future[str], int] = {}  # of the rows that are running
        for line in lines:
            running = self._threads.submit(self._result, line)
            sizes[running] = len(line)
            running.add_done_callback(finished.put)
            while len(sizes) == IN_FLIGHT or sum(sizes.values()) > CHARACTERS_IN_FLIGHT or not finished.empty():
                done = finished.get()
                del sizes[done]
                yield done.result()
        for _ in sizes:
            yield finished.get().result()

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if self._column not in batch:
            raise KeyError(f"the batch has no column {self._column!r}; give column= one of {', '.join(batch)}")
        results = list(self._threads.map(self._result, batch[self._column]))
        return {**batch, "result": np.array(results, object)}

    def _result(self, line: str) -> str:
        custom_id = None
        stamp: Json = {"max_length": self.max_length}
        try:
            row = read_row(line)
            custom_id = row["custom_id"]
            stamp["request"] = request_digest(row)
            reply = self._reply(row)
            answer = reply.whole()
            if for_pictures := self.picture_identity(row):
                stamp["model"] = for_pictures
            return result_row(custom_id, answer, **stamp, cut_off=_cut_off(reply))
        except Exception as error:
            return result_row(custom_id, as_api_error(error), **stamp)

    def refusal(self, line: str) -> str | None:
        """The message with which the row would be refused before it runs, if any."""
        try:
            self._reply(read_row(line)).close()
        except Exception as error:
            return str(as_api_error(error))
        return None

    def _reply(self, row: Json) -> Reply:
        url, body = request_of(row)
        ask = parse(ROUTES[url], body)
        if ask.is_streamed and "stream" in ask.model_fields_set:  # Ollama's routes stream unless told not to
            raise ApiError(400, "a batch job cannot stream; leave out stream", param="stream")
        return ask.reply(self.served)

    def close(self) -> None:
        """Ends the rows that are still running, and frees the model."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._engine.close()
        self._threads.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _cut_off(reply: Reply) -> str | None:
    """What cut an answer of the finished reply short. The context goes first, since the row did not ask for that."""
    if not reply.answers:
        return None
    causes = {done.cut_off for done in reply.answers.done.values()}
    for cause in ("context", "max_tokens"):
        if cause in causes:
            return cause
    return None


class _SharedEncoder(Encoder):
    """The thread that has the turn also runs the texts of all who wait: one row would leave a pass mostly empty."""

    def __init__(self, source: Source, **options: Any) -> None:
        super().__init__(source, **options)
        self._waiting = collections.deque[tuple[Sequence[Tokens], Future[Floats]]]()
        self._turn = threading.Lock()

    def run(self, texts: Sequence[Tokens], progress: Callable[[int], object] = lambda n_texts: None) -> Floats:
        own = Future[Floats]()
        self._waiting.append((texts, own))
        with self._turn:
            if own.done():
                return own.result()
            calls = [self._waiting.popleft() for _ in range(len(self._waiting))]
            try:
                all_texts = [text for their_texts, _ in calls for text in their_texts]
                rows = super().run(all_texts, progress)
                for their_texts, future in calls:
                    future.set_result(rows[: len(their_texts)])
                    rows = rows[len(their_texts) :]
            except Exception as error:
                for _, future in calls:
                    future.set_exception(error)
        return own.result()
