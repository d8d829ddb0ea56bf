"""What `pyggml serve` does before it swaps models."""

import gc

import pytest


@pytest.fixture(autouse=True)
def frozen_objects():
    """Each swap collects garbage, which would take seconds among all that the other tests have left."""
    gc.freeze()
    yield
    gc.unfreeze()
