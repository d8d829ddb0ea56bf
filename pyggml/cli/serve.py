"""`pyggml serve`."""

from __future__ import annotations

import socket
from importlib.util import find_spec
from typing import Annotated

from typer import Option

import pyggml as gg
from pyggml.cli.options import ChatTemplate, ModelOptions, Source
from pyggml.cli.terminal import note


def serve(
    source: Source,
    options: ModelOptions,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8080,
    api_key: Annotated[str | None, Option(envvar="PYGGML_API_KEY", help="Clients must send this key.")] = None,
    alias: Annotated[str | None, Option("-a", "--alias", help="The model's name in answers.")] = None,
    parallel: Annotated[int, Option("-np", "--parallel", min=1, help="Sequences that keep a whole window.")] = 8,
    max_queue: Annotated[int, Option(min=1, help="Answers running or waiting, before a 429.")] = 128,
    chat_template: ChatTemplate = None,
) -> None:
    """Serve a model over the OpenAI API."""
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise gg.Error("serving needs the server extra: pip install 'pyggml[server]'")
    if api_key == "":
        raise ValueError("--api-key is empty; give a key, or leave the option out")
    from pyggml.server import Service, run_server

    is_v6 = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_v6 else socket.AF_INET)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise gg.Error(f"cannot listen on {host}:{port}: {reason}; choose another --host or --port") from error
    with listener, gg.LLM(options.load(source, chat_template), n_seq_max=parallel, **options.context) as llm:
        llm.generate("Hello", max_tokens=2)  # compiles and packs now, so that the first client does not wait
        llm.forget()
        service = Service(llm, name=alias or llm.model.name, api_key=api_key, max_queue=max_queue)
        url = f"http://{f'[{host}]' if is_v6 else host}:{listener.getsockname()[1]}/v1"
        run_server(service, listener, lambda: note(f"serving {service.name} at {url}"))
