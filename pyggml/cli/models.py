"""`pyggml pull`, `list` and `rm`: the models on this machine. They lie in the hub's cache and in Ollama's store."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from pyggml.cli.terminal import note, show, size
from pyggml.errors import Error
from pyggml.formats import pulling
from pyggml.formats.stores.listing import models_of, stored_models
from pyggml.formats.stores.locate import hub_model
from pyggml.formats.stores.removal import Removal, plan_removal

HubModel = Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, such as owner/name or owner/name:Q4_K_M.")]


def pull(source: HubModel) -> None:
    """Download all that a model needs to run offline. Run it again to resume."""
    try:
        path = pulling.pull(source)
    except KeyboardInterrupt:
        note(f"Interrupted. To go on from here, run `pyggml pull {source}` again.")
        raise
    repo, _ = hub_model(source, "pull")
    listed = [f"{model.source} ({size(model.n_bytes)})" for model in models_of(repo) if model.path == path]
    note(f"{listed[0] if listed else source} is ready.")


def list_models() -> None:
    """Show the models that can be run offline, from the hub's cache and Ollama's store."""
    models = stored_models()
    if not models:
        note("There are no models yet. Get one with `pyggml pull HuggingFaceTB/SmolLM2-135M-Instruct`.")
        return
    rows = [("MODEL", "SIZE", "MODIFIED")]
    rows += [(model.source, size(model.n_bytes), f"{model.modified.astimezone():%Y-%m-%d %H:%M}") for model in models]
    width = max(len(name) for name, _, _ in rows)
    for name, n_bytes, modified in rows:
        show(f"{name:<{width}}  {n_bytes:>11}  {modified}\n")


def rm(
    source: HubModel,
    yes: Annotated[bool, typer.Option("-y", "--yes", help="Do not ask.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="Remove every model of the repository.")] = False,
) -> None:
    """Remove a model from the hub's cache, after saying what goes and asking."""
    removal = plan_removal(source, everything=everything)
    _describe(removal)
    if not yes:
        _confirm(removal)
        if plan_removal(source, everything=everything) != removal:
            raise Error("nothing was removed, since the files changed meanwhile; run the command again")
    removal.execute()
    note(f"Removed, which freed {size(removal.n_bytes)}.")


def _describe(removal: Removal) -> None:
    what = f"all of {removal.repo}" if removal.is_whole else f"these files of {removal.repo}"
    note(f"This removes {what} from the hub's cache, which other programs share:")
    for name, n_bytes in removal.freed.items():
        note(f"  {size(n_bytes):>11}  {_one_line(name)}")
    if removal.staying:
        staying = ", ".join(map(_one_line, removal.staying))
        note(f"These stay, until `pyggml rm --all {removal.repo}`: {staying}")


def _confirm(removal: Removal) -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise Error("nothing was removed, since there is no terminal to ask on; add --yes")
    show(f"Remove them, and free {size(removal.n_bytes)}? [y/N] ", sys.stderr)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        note("Nothing was removed.")
        raise typer.Exit(1)


def _one_line(name: str) -> str:
    return name if name.isprintable() else ascii(name)
