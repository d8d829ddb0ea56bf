import pytest

import pyggml as gg
from tests.text.chats import tagged_checkpoint


@pytest.fixture(scope="package")
def tagged(tmp_path_factory):
    """A model in whose vocabulary the tags of `chats.TEMPLATES` are tokens."""
    with gg.LLM(tagged_checkpoint(tmp_path_factory.mktemp("tagged")), n_ctx=8192, n_threads=1) as llm:
        yield llm
