"""What reaches a terminal is text."""

import io
import logging
import sys

from pyggml import cli


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_name_in_the_log_cannot_steer_the_terminal(monkeypatch):
    logger = logging.getLogger("pyggml")
    level = logger.level
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(cli, "app", lambda prog_name: logger.info("loaded %s", "a\x1b[2Jb"))
    cli.main()
    logger.setLevel(level)
    assert sys.stderr.getvalue() == "loaded a\\x1b[2Jb\n"
