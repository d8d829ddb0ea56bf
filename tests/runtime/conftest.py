import pytest

from pyggml.runtime.decoder import Decoder


@pytest.fixture
def passes(monkeypatch):
    """For each micro-batch that runs from now on, how many tokens each of its sequences had."""
    seen, compute = [], Decoder._compute

    def counting(self, runs, outputs):
        plan = compute(self, runs, outputs)
        seen.append([len(run.tokens) for run in runs])
        return plan

    monkeypatch.setattr(Decoder, "_compute", counting)
    return seen


@pytest.fixture
def interrupt(monkeypatch):
    """`interrupt(n)` presses Ctrl-C just after the nth micro-batch from now has written its cells."""
    compute = Decoder._compute

    def after(n):
        def interrupted(self, runs, outputs):
            nonlocal n
            plan, n = compute(self, runs, outputs), n - 1
            if n == 0:
                raise KeyboardInterrupt
            return plan

        monkeypatch.setattr(Decoder, "_compute", interrupted)

    return after
