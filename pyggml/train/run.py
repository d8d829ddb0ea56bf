"""`finetune`: check everything, then train from the start or from a checkpoint, and write the adapter."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pyggml.errors import Error
from pyggml.graph.graph import MAX_THREADS
from pyggml.graph.types import Type
from pyggml.kv.store import MAX_POSITION
from pyggml.runtime.arguments import count, real
from pyggml.runtime.loaded import LoadedModel
from pyggml.runtime.model import Model, load
from pyggml.system.log import LOG
from pyggml.train.adapter import MAX_RANK, Adapter
from pyggml.train.checkpoints import Checkpoint, write_checkpoint
from pyggml.train.examples import Rows, read_lessons
from pyggml.train.identity import Identity, identity_of
from pyggml.train.loop import Loop, NotFiniteError
from pyggml.train.output import Output, Record, open_output
from pyggml.train.plan import Options, Plan, n_counted, n_tokens, split_beside, split_off


@dataclass(frozen=True)
class Progress:
    """Where a run stands after `step` of its `n_steps`. Losses are means over counted tokens, in nats.

    `loss` is the latest step's, and None before the first. `held_out_loss` is None unless it was taken just now.
    """

    step: int
    n_steps: int
    loss: float | None
    held_out_loss: float | None
    tokens_per_second: float | None
    seconds_left: float | None


@dataclass(frozen=True)
class Finetuned:
    """A finished run. `path` is the adapter, and `was_done` says that an earlier call had already made it.

    `losses` has one for each step. `held_out_losses` are by the number of steps done, so the base model's is at 0.
    """

    path: Path
    losses: list[float]
    held_out_losses: dict[int, float]
    was_done: bool


def finetune(
    model: Model | str | os.PathLike[str],
    rows: Rows,
    output: str | os.PathLike[str],
    *,
    quantize: Type | str | None = None,
    rank: int = 16,
    alpha: float = 32,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float = 5e-4,
    weight_decay: float = 0.01,
    max_grad_norm: float = 1.0,
    seed: int = 0,
    held_out: Rows | float | None = None,
    max_length: int | None = None,
    skip_bad_rows: bool = False,
    checkpoint_seconds: float = 60,
    force: bool = False,
    n_threads: int | None = None,
    on_progress: Callable[[Progress], object] | None = None,
) -> Finetuned:
    """Trains a LoRA adapter on `rows`, a file of JSON lines or a list of dictionaries, and writes a PEFT folder.

    `held_out` is a number or a share of those rows, or other rows. `epochs` and `batch_size` follow from the rows.
    After any interruption, the same call goes on to the same result. `on_progress` is called after each step, and
    may raise to stop the run. [finetuning.md](finetuning.md) describes the rows and the options.
    """
    options = Options(
        rank=count("rank", rank, 1, MAX_RANK),
        alpha=real("alpha", alpha, 1e-6, 1e6),
        epochs=None if epochs is None else count("epochs", epochs),
        batch_size=None if batch_size is None else count("batch_size", batch_size),
        learning_rate=real("learning_rate", learning_rate, 1e-30),
        weight_decay=real("weight_decay", weight_decay, 0, 1),
        max_grad_norm=real("max_grad_norm", max_grad_norm, 0),
        seed=count("seed", seed, 0, 2**32 - 1),
    )
    checkpoint_seconds = real("checkpoint_seconds", checkpoint_seconds, 0)
    if n_threads is not None:
        n_threads = count("n_threads", n_threads, 1, MAX_THREADS)
    if not isinstance(model, LoadedModel):
        model = load(model, quantize=quantize, mmproj=False)
    elif quantize is not None:
        raise ValueError("quantize is for a model that is given by name; give it to pyggml.load instead")

    read = functools.partial(
        read_lessons,
        tokenizer=model.tokenizer,
        max_length=_length_limit(model, max_length),
        n_vocab=model.n_vocab,
        skip_bad_rows=skip_bad_rows,
    )
    lessons = read(rows)
    if held_out is None or isinstance(held_out, int | float):
        split = split_off(lessons, held_out, options.seed)
    else:
        split = split_beside(lessons, read(held_out))
    plan = Plan(split.trained, split.held_out, options)

    given = [Path(name).expanduser() for name in (rows, held_out) if isinstance(name, str | os.PathLike)]
    with open_output(Path(output).expanduser(), [*given, *model.paths]) as folder:
        identity = identity_of(model, lessons.digest, split.identity, plan.options)
        earlier = folder.earlier_work(identity, force=force)
        if isinstance(earlier, Record):
            if earlier.failure:
                raise Error(earlier.failure)
            return Finetuned(folder.folder, earlier.losses, earlier.held_out_losses, was_done=True)
        if earlier:
            plan = Plan(*earlier.lessons(), plan.options)
        run = _Run(model, plan, folder, identity, n_threads)
        _describe(plan, split.name, earlier)
        if earlier:
            earlier.restore(run.loop.state)
        return run.finish(checkpoint_seconds, on_progress)


def _length_limit(model: LoadedModel, max_length: int | None) -> int:
    """By default the trained length. A model with a table of positions has no more than those."""
    n_positions = model.network.max_positions
    if max_length is None:
        return n_positions or model._n_trained or MAX_POSITION - 1
    return count("max_length", max_length, 2, n_positions or MAX_POSITION - 1)


def _describe(plan: Plan, held_name: str, checkpoint: Checkpoint | None) -> None:
    tokens = f"{n_tokens(plan.lessons):,} tokens, of which {n_counted(plan.lessons):,} count"
    LOG.info("Rows: %s, with %s. Held out: %s.", f"{len(plan.lessons):,}", tokens, held_name)
    LOG.info(
        "Epochs: %d. Batch size: %d. Steps: %s.", plan.options.epochs, plan.options.batch_size, f"{plan.n_steps:,}"
    )
    if checkpoint:
        LOG.info("Resuming from the checkpoint after step %s.", f"{len(checkpoint.losses):,}")


class _Run:
    """The loop, with its checkpoints and its reports."""

    def __init__(
        self, model: LoadedModel, plan: Plan, output: Output, identity: Identity, n_threads: int | None
    ) -> None:
        options = plan.options
        self._adapter = Adapter(model, rank=options.rank, alpha=options.alpha, seed=options.seed)
        self.loop = Loop(self._adapter, plan, n_threads)
        self._plan = plan
        self._output = output
        self._identity = identity

    def finish(self, checkpoint_seconds: float, on_progress: Callable[[Progress], object] | None) -> Finetuned:
        """Does the steps that are left, and writes the adapter."""
        state = self.loop.state
        try:
            self._train(checkpoint_seconds, on_progress or (lambda progress: None))
        except NotFiniteError as error:
            raise Error(self._keep_last_good(error)) from None
        except BaseException:  # such as Ctrl-C
            if self.loop.n_done and not self.loop.is_updating:
                self._save()
                LOG.info("Stopped after step %s. The same command goes on from there.", f"{self.loop.n_done:,}")
            raise
        self._save()
        self._output.publish(self._adapter, self._identity, state)
        return Finetuned(self._output.folder, state.losses, state.held_out_losses, was_done=False)

    def _train(self, checkpoint_seconds: float, on_progress: Callable[[Progress], object]) -> None:
        loop = self.loop
        plan = self._plan
        clock = _Clock(plan.n_tokens - sum(n_tokens(plan.batch(step)) for step in range(loop.n_done)))
        saved_at = time.monotonic()
        while True:
            loop.evaluate()
            loss = loop.state.losses[-1] if loop.n_done else None
            held_out_loss = loop.state.held_out_losses.get(loop.n_done)
            on_progress(Progress(loop.n_done, plan.n_steps, loss, held_out_loss, clock.speed, clock.seconds_left))
            if loop.n_done == plan.n_steps:
                break
            with clock.timing(n_tokens(plan.batch(loop.n_done))):
                loop.step()
            if time.monotonic() - saved_at >= checkpoint_seconds:
                self._save()
                saved_at = time.monotonic()
        loop.check_result()

    def _save(self) -> None:
        write_checkpoint(self._output.checkpoint_path, self._identity, self._plan, self.loop.state)

    def _keep_last_good(self, error: NotFiniteError) -> str:
        """Writes the adapter as it was before the update that did the harm, and gives the message."""
        n_done = self.loop.n_done
        if not n_done:
            return f"{error} before any update, so the fault is in the model's weights; nothing was written"
        failure = (
            f"{error} after step {n_done:,}, so training stopped. The output holds the last good adapter, "
            f"from after step {n_done - 1:,}. To try again, give a lower --learning-rate, and --force"
        )
        self._save()
        self._adapter.values[:] = self.loop.state.good_values
        self._output.publish(self._adapter, self._identity, self.loop.state, failure)
        return failure


class _Clock:
    """Estimates the time left from the tokens left. The first step compiles and plans, so it counts only at first."""

    def __init__(self, n_tokens_left: int) -> None:
        self._n_left = n_tokens_left
        self._n_steps = 0
        self._n_timed = 0  # tokens
        self._seconds = 0.0

    @contextlib.contextmanager
    def timing(self, n_tokens: int) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._n_steps += 1
        if self._n_steps == 2:
            self._n_timed = 0
            self._seconds = 0
        self._seconds += time.perf_counter() - start
        self._n_timed += n_tokens
        self._n_left -= n_tokens

    @property
    def speed(self) -> float | None:
        return self._n_timed / self._seconds if self._seconds else None

    @property
    def seconds_left(self) -> float | None:
        return self._n_left / self.speed if self.speed else None
