import pytest

from pyggml.cpu import plan


@pytest.fixture(autouse=True)
def tiny_tasks(monkeypatch):
    """Makes even the tests' small tensors worth splitting between threads."""
    monkeypatch.setattr(plan, "MIN_TASK_NS", 1)
