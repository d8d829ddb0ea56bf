import pytest

from tests.peer import libggml


@pytest.fixture(autouse=True)
def needs_the_peer():
    pytest.importorskip("llama_cpp")


@pytest.fixture
def ggml():
    with libggml.Context() as context:
        yield context
