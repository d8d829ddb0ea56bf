"""`pyggml serve`."""

from __future__ import annotations

import contextlib
import gc
import ipaddress
import socket
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import pyggml as gg
from pyggml.cli.inputs import read_template
from pyggml.cli.options import ChatTemplate, Drafts, ModelOptions, PromptsOnDisk, ReasoningFormat, Vision
from pyggml.cli.terminal import note
from pyggml.system.memory import give_back_memory

if TYPE_CHECKING:
    from pyggml.server.registry import Loader, Registry

_MODELS_HELP = "GGUF files, checkpoint folders, hub ids or ollama:NAME. With none, what `pyggml list` shows."


def serve(
    options: ModelOptions,
    drafts: Drafts,
    on_disk: PromptsOnDisk,
    vision: Vision,
    sources: Annotated[list[str] | None, Argument(metavar="[MODEL]...", help=_MODELS_HELP)] = None,
    model: Annotated[
        list[str] | None, Option("-m", "--model", metavar="MODEL", help="Another way to give MODEL.")
    ] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8080,
    api_key: Annotated[str | None, Option(envvar="PYGGML_API_KEY", help="Clients must send this key.")] = None,
    no_api_key: Annotated[
        bool, Option("--no-api-key", help="Serve the network without a key: all who reach the port may call.")
    ] = False,
    alias: Annotated[list[str] | None, Option("-a", "--alias", help="A model's name; give one for each.")] = None,
    models_max: Annotated[int, Option(min=0, help="Models in memory at once; 0 is as many as fit.")] = 0,
    models_memory: Annotated[
        str | None, Option(metavar="SIZE", help="Memory for all models, such as 8GB. By default, what is free.")
    ] = None,
    parallel: Annotated[int, Option("-np", "--parallel", min=1, help="Sequences that keep a whole window.")] = 8,
    max_queue: Annotated[int, Option(min=1, help="Answers running or waiting, before a 429.")] = 128,
    cors_origins: Annotated[str, Option(help="Origins whose pages may call, with commas; * is all.")] = "",
    allowed_hosts: Annotated[str, Option(help="More names that clients may use for the server; * is all.")] = "",
    reasoning_format: ReasoningFormat = "auto",
    chat_template: ChatTemplate = None,
) -> None:
    """Serve models over the APIs of OpenAI, Anthropic and Ollama, with a chat page."""
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise gg.Error("serving needs the server extra: pip install 'pyggml[server]'")
    from pyggml.server import Service, run_server
    from pyggml.server.callers import Callers
    from pyggml.server.registry import Loader

    given = [*(sources or []), *(model or [])]
    aliases = alias or []
    if len(given) != 1:
        for_one = {"--lora": options.lora, "-md": drafts.model_draft, "--mmproj": vision.mmproj}
        _refuse_any(for_one | {"--chat-template": chat_template})
    if aliases and len(aliases) != len(given):
        raise ValueError(f"give one --alias for each model, in their order: {len(given)}, not {len(aliases)}")
    max_bytes = _bytes_in(models_memory)
    for_llm = {"n_seq_max": parallel, "draft": drafts.draft, "image_max_tokens": vision.image_max_tokens}
    loader = Loader(
        quantize=options.quantize,
        repack=False if options.no_repack else None,
        lora=options.lora,
        mmproj=vision.tower,
        chat_template=chat_template and read_template(chat_template),
        llm=for_llm | on_disk.keywords | options.context,
    )
    api_key = _checked_key(api_key, no_api_key=no_api_key)
    host = host.strip("[]") or "0.0.0.0"
    listener, is_local = _listen(host, port, may_be_public=bool(api_key) or no_api_key)
    with listener:
        names = _listed(allowed_hosts)
        if not (is_local or names):
            # A network has names of its own for this machine. A page that takes one of them over still lacks the key.
            names = ["*"] if api_key else [socket.gethostname()]
        callers = Callers(_listed(cors_origins), [host, *names])
        models, description = _registry(given, aliases, loader, models_max or None, max_bytes)
        service = Service(
            models,
            api_key=api_key,
            max_queue=max_queue,
            separate_reasoning=reasoning_format != "none",
            cors_origins=callers.origins,
            allowed_hosts=callers.hosts,
        )
        url = _url(host, port=listener.getsockname()[1])
        if not models.only:  # a swap collects garbage with the GIL held, and need not look at all that was imported
            give_back_memory()
            gc.freeze()
        run_server(service, listener, lambda: _greet(description, url))


def _greet(description: str, url: str) -> None:
    note(f"serving {description} at {url}")
    note(f"the chat page, and the address for Ollama's apps: {url.removesuffix('/v1')}")


def _registry(
    given: list[str], aliases: list[str], loader: Loader, max_models: int | None, max_bytes: int | None
) -> tuple[Registry, str]:
    """The models, and what to say of them."""
    from pyggml.server.registry import Registry, Room

    if len(given) == 1:
        if max_bytes:
            raise ValueError("--models-memory is for several models, and a lone one stays loaded; size it with -c")
        engine = loader.load_alone(given[0])
        if isinstance(engine, gg.LLM):
            name = engine.model.name
            length = engine.context.describe()
        else:
            name = engine.name
            length = f"texts of up to {engine.max_tokens:,} tokens"
        name = aliases[0] if aliases else name
        return Registry.of_one(engine, name), f"{name} with {length}"

    loader.check()
    room = Room(max_models, max_bytes)
    if given:
        models = Registry.of_named(given, aliases, loader, room)
        return models, ", ".join(f"{offer.name} ({offer.max_tokens:,} tokens)" for offer in models.offers())
    models = Registry.of_stored(loader, room)
    return models, f"what `pyggml list` shows ({len(models.offers())} now)"


def _refuse_any(flags: dict[str, str | None]) -> None:
    for flag, value in flags.items():
        if value is not None:
            raise ValueError(f"{flag} belongs to one model; name exactly one, or give that model a server of its own")


def _bytes_in(size: str | None) -> int | None:
    from pydantic import ByteSize, TypeAdapter

    if size is None:
        return None
    with contextlib.suppress(ValueError):
        n_bytes = int(TypeAdapter(ByteSize).validate_python(size))
        if n_bytes >= 10**6:  # less is a number whose unit was left out
            return n_bytes
    raise ValueError(f"--models-memory should be a size with its unit, such as 8GB or 500MiB, not {size!r:.40}")


def _checked_key(api_key: str | None, *, no_api_key: bool) -> str | None:
    if api_key is None:
        return None
    api_key = api_key.strip()  # a header cannot carry the line end of a key that was read from a file
    if not api_key:
        raise ValueError("--api-key is empty; give a key, or leave the option out")
    if no_api_key:
        raise ValueError("give --api-key (or PYGGML_API_KEY) or --no-api-key, not both")
    return api_key


def _url(host: str, port: int) -> str:
    if ":" in host:  # IPv6
        host = f"[{host}]"
    return f"http://{host}:{port}/v1"


def _listen(host: str, port: int, *, may_be_public: bool) -> tuple[socket.socket, bool]:
    """A listening socket, and whether only this machine can reach it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        # The address decides, since it has many spellings: 0, 0.0.0.0 and the machine's name may all be public.
        *_, address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0]
        is_local = ipaddress.ip_address(address[0]).is_loopback
        if not (is_local or may_be_public):
            raise ValueError(
                f"--host {host} lets other machines call; give them a key with --api-key or PYGGML_API_KEY, "
                "or let all of them in with --no-api-key"
            )
        return socket.create_server(address, family=family), is_local
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise gg.Error(f"cannot listen on {host}:{port}: {reason}; choose another --host or --port") from error


def _listed(text: str) -> list[str]:
    return text.replace(",", " ").split()
