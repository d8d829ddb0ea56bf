"""`pyggml batch`."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from pyggml.cli.options import ChatTemplate, Drafts, ModelOptions, Source
from pyggml.cli.terminal import note


def batch(
    source: Source,
    options: ModelOptions,
    drafts: Drafts,
    requests: Annotated[Path, Option("-i", "--input", help="A JSONL file of requests in OpenAI's Batch format.")],
    results: Annotated[
        Path, Option("-o", "--output", help="The JSONL file of results. If it exists, the job goes on.")
    ],
    parallel: Annotated[int, Option("-np", "--parallel", min=1, help="Sequences that keep a whole window.")] = 16,
    ray: Annotated[bool, Option("--ray", help="Run on Ray Data: here, or on the cluster at RAY_ADDRESS.")] = False,
    actors: Annotated[
        int | None, Option(min=1, help="With --ray, copies of the model; by default one a machine.")
    ] = None,
    chat_template: ChatTemplate = None,
) -> None:
    """Answer a file of chat, completion or embedding requests. The same command resumes a job that was stopped."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from pyggml.batch import Worker, ray_session
    from pyggml.batch.cluster import results_on_ray
    from pyggml.batch.job import open_job

    if actors and not ray:
        raise ValueError("--actors needs --ray")
    settings: dict[str, Any] = options.context | {
        "source": _for_any_folder(source),
        "quantize": options.quantize,
        "lora": _for_any_folder(options.lora),
        "repack": False if options.no_repack else None,
        "draft": _for_any_folder(drafts.draft),
        "n_seq_max": parallel,
        "chat_template": chat_template and options.load(source, chat_template).tokenizer.chat_template,
    }
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with contextlib.ExitStack() as stack:
        worker = stack.enter_context(Worker(**settings))  # which reads no weights yet, but finds what is wrong
        job = stack.enter_context(open_job(requests.expanduser(), results.expanduser()))
        if ray:
            stack.enter_context(ray_session())
        bar = stack.enter_context(Progress(*columns, console=console, transient=True, disable=not console.is_terminal))
        task = bar.add_task("rows", total=job.count())
        job.advance = lambda: bar.advance(task)
        for result in results_on_ray(job.pending(), actors, settings) if ray else worker.results(job.pending()):
            job.write(result)
    kept = f"; {job.n_kept:,} were there already" if job.n_kept else ""
    note(f"wrote {job.n_written:,} rows to {results}, {job.n_failed:,} of them errors{kept}")


def _for_any_folder(source: object) -> object:
    """An actor may run in another folder than this process."""
    is_path = isinstance(source, str) and os.path.exists(os.path.expanduser(source))
    return os.path.abspath(os.path.expanduser(str(source))) if is_path else source
