"""Tiny models behind a server in this process, so that tests can look at what is loaded."""

import contextlib
import socket
import threading
import time

import openai
import uvicorn

from pyggml.api import Ask
from pyggml.server import Service
from pyggml.server.registry import Loader, Registry, Room
from tests.formats.files import REFERENCE
from tests.runtime.encoders import FOLDER

LLAMA = str(REFERENCE / "llama")
GEMMA = str(REFERENCE / "gemma3")
BERT = str(FOLDER / "bert")
TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
LOADER = Loader(chat_template=TEMPLATE, llm={"n_ctx": 512, "n_threads": 1})


def registry_of(*given, aliases=(), **room):
    return Registry.of_named(given, aliases, LOADER, Room(**room))


def loaded(registry):
    return {offer.name for offer in registry.offers() if offer.is_loaded}


def lend(registry, name, has_left=lambda: False):
    return registry.lend(Ask(model=name), has_left)


def use(registry, name):
    with lend(registry, name) as (own_name, _):
        return own_name


def until(is_so):
    deadline = time.monotonic() + 60
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextlib.contextmanager
def client_of(registry):
    server = uvicorn.Server(uvicorn.Config(Service(registry).app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.closing(registry):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=120) as client:
                client.root = url
                yield client
        finally:
            server.should_exit = True
            thread.join()
