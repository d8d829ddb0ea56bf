"""The logger "pyggml", which is silent until the program sets up logging. Only errors are never lost."""

from __future__ import annotations

import logging

LOG = logging.getLogger("pyggml")


class _ErrorsOnly(logging.Handler):
    """Takes the place of Python's last resort, which would print warnings too."""

    def emit(self, record: logging.LogRecord) -> None:
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger:
            if any(handler is not self for handler in logger.handlers):
                return
            logger = logger.parent if logger.propagate else None
        if logging.lastResort:
            logging.lastResort.handle(record)


LOG.addHandler(_ErrorsOnly(logging.ERROR))
