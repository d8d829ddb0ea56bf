"""`pyggml serve`."""

from __future__ import annotations

import contextlib
import socket
from importlib.util import find_spec
from typing import Annotated, Literal

from typer import Option

import pyggml as gg
from pyggml.cli.options import ChatTemplate, Drafts, ModelOptions, Source
from pyggml.cli.terminal import note
from pyggml.text import constraint


def serve(
    source: Source,
    options: ModelOptions,
    drafts: Drafts,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8080,
    api_key: Annotated[str | None, Option(envvar="PYGGML_API_KEY", help="Clients must send this key.")] = None,
    alias: Annotated[str | None, Option("-a", "--alias", help="The model's name in answers.")] = None,
    parallel: Annotated[int, Option("-np", "--parallel", min=1, help="Sequences that keep a whole window.")] = 8,
    max_queue: Annotated[int, Option(min=1, help="Answers running or waiting, before a 429.")] = 128,
    cors_origins: Annotated[str, Option(help="Origins whose pages may call, with commas; * is all.")] = "",
    reasoning_format: Annotated[
        Literal["none", "deepseek", "auto"],
        Option(help="With deepseek or auto, every chat completion has its thought in reasoning_content."),
    ] = "none",
    chat_template: ChatTemplate = None,
) -> None:
    """Serve a model over the APIs of OpenAI and Anthropic."""
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise gg.Error("serving needs the server extra: pip install 'pyggml[server]'")
    if api_key == "":
        raise ValueError("--api-key is empty; give a key, or leave the option out")
    from pyggml.runtime.encoder import is_encoder
    from pyggml.server import Service, run_server

    is_v6 = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_v6 else socket.AF_INET)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise gg.Error(f"cannot listen on {host}:{port}: {reason}; choose another --host or --port") from error
    with listener, contextlib.ExitStack() as stack:
        model: gg.LLM | gg.Encoder
        # Each is run once, which compiles and packs now, so that the first client does not wait.
        if is_encoder(source):
            if options.lora:
                raise ValueError("--lora is not supported for an encoder")
            model = stack.enter_context(gg.Encoder(source, quantize=options.quantize, n_threads=options.n_threads))
            model.run(model.tokenize(["Hello"], query="Hello" if model.is_reranker else None, truncate=True))
            name = model.name
        else:
            loaded = options.load(source, chat_template)
            model = stack.enter_context(gg.LLM(loaded, n_seq_max=parallel, draft=drafts.draft, **options.context))
            model.generate("Hello", max_tokens=2)
            model.forget()
            with contextlib.suppress(gg.Error):  # this holds the GIL for long, so no stream should be waiting
                constraint.engine(model.tokenizer)
            name = loaded.name
        service = Service(
            model,
            name=alias or name,
            api_key=api_key,
            max_queue=max_queue,
            separate_reasoning=reasoning_format != "none",
            cors_origins=[origin.rstrip("/") for origin in cors_origins.replace(",", " ").split()],
        )
        url = f"http://{f'[{host}]' if is_v6 else host}:{listener.getsockname()[1]}/v1"
        run_server(service, listener, lambda: note(f"serving {service.name} at {url}"))
