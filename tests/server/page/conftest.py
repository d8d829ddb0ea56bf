"""A server whose model says what each test wants, and a Chromium that can reach nothing else."""

import os
import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

import pyggml as gg
from tests.server.page.user import User, serving
from tests.text.chats import TEMPLATES, saying, tagged_checkpoint

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE_SECONDS = 60  # kernels may have to be compiled


class Script:
    """What the model says next, and the prompts that it got."""

    def __init__(self, llm):
        self._llm = llm
        self.prompt = None
        self.resumed = threading.Event()

    def say(self, text, then=""):
        """Between `text` and `then`, the model waits for `resumed`."""
        tokenizer = self._llm.tokenizer
        n_before = len(tokenizer.encode(text, add_special=False, parse_special=True))
        lengths = []

        def watch(tokens, logits):
            if not lengths:
                self.prompt = tokenizer.decode(tokens, special=True)
            if then and len(lengths) == n_before:
                self.resumed.wait(PATIENCE_SECONDS)
            lengths.append(len(tokens))

        self.resumed.clear()
        self._llm.defaults["logits_processors"] = [saying(tokenizer, text + then), watch]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with gg.LLM(tagged_checkpoint(tmp_path_factory.mktemp("tagged")), n_threads=1, n_ctx=256) as llm:
        llm.tokenizer.chat_template = TEMPLATES["json in tags"]
        yield llm


@pytest.fixture(scope="module")
def url(llm):
    with serving(llm) as url:
        yield url


@pytest.fixture
def script(llm):
    script = Script(llm)
    yield script
    script.resumed.set()
    llm.defaults.pop("logits_processors", None)


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    names = [os.environ.get("PYGGML_CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
    path = next(filter(None, map(shutil.which, names)), None)
    if not path:
        give_up = pytest.fail if os.environ.get("PYGGML_NEEDS_CHROMIUM") else pytest.skip
        give_up("there is no chromium on PATH, and PYGGML_CHROMIUM names none")
    environment = {"HOME": str(tmp_path_factory.mktemp("home")), "PATH": os.environ["PATH"]}
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS, env=environment)
        yield browser
        browser.close()


@pytest.fixture
def user(chromium, url):
    """Someone with a new profile, on the page. No script may fail, break the policy or call another host."""
    with chromium.new_context(reduced_motion="reduce") as context:
        faults = []
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        context.on("request", lambda request: "//127.0.0.1:" in request.url or faults.append(request.url))
        yield User(context.new_page()).visit(url)
    assert faults == []
