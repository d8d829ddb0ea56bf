"""The routes of `pyggml.api` over HTTP. The `LLM` does all the scheduling.

    app.py        the routes and the key; start here
    registry/     the models: their names, and which of them are in memory
    bodies.py     how large a body may be
    exchange.py   one request's thread and its response, whole or streamed
    events.py     a stream's events, and its keep-alives
    progress.py   the log's lines about a long prompt
    queue.py      how many answers may be running or waiting
    callers.py    which hosts and web pages may call
    metrics.py    /metrics and the log

What a request's fields mean is in `pyggml.api`.
"""

from pyggml.server.app import Service, run_server

__all__ = ["Service", "run_server"]
