"""A request on its way to the scheduler. In an event loop, another thread first encodes its prompt."""

from __future__ import annotations

from collections.abc import Callable

from pyggml.runtime.engine.driver import Driver, finished
from pyggml.runtime.engine.strategy import Strategy


class Submission:
    """`strategy` is None while the prompt is being encoded, or if it was refused.

    Once it is set, the future is left alone: Ctrl-C could leave its lock held, on which a finalizer would then hang.
    """

    def __init__(self, driver: Driver, given: Strategy | Callable[[], Strategy]) -> None:
        self.strategy: Strategy | None = None
        self._driver = driver
        if isinstance(given, Strategy):
            self._submit(given)
        else:
            self._future = driver.prepare(lambda: self._submit(given()))

    @property
    def was_refused(self) -> bool:
        """Whether encoding has failed."""
        return self.strategy is None and self._future.done() and self._future.exception() is not None

    def wait(self) -> Strategy:
        """The strategy, or the error that refused it."""
        return self.strategy or self._future.result()

    async def awaited(self) -> Strategy:
        """As `wait`, in an event loop."""
        return self.strategy or await finished(self._future)

    def cancel(self) -> None:
        """Ends the request, and waits for that."""
        if self.strategy or self._future.exception() is None:
            self._driver.scheduler.cancel(self.wait())

    def cancel_soon(self, *, drives: bool) -> None:
        """Has the request end at the next turn. Unless this `drives` that turn, it comes when somebody next waits."""

        def cancel(_: object = None) -> None:
            strategy = self.strategy
            if strategy is None or strategy.request.outcome is not None:
                return
            self._driver.scheduler.cancel(strategy, wait=False)
            if drives:
                self._driver.run_until(lambda: strategy.request.outcome is not None)

        if self.strategy:
            cancel()
        else:
            self._future.add_done_callback(cancel)

    def _submit(self, strategy: Strategy) -> Strategy:
        self._driver.scheduler.submit(strategy)
        self.strategy = strategy
        return strategy
