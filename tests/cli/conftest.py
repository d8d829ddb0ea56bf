import subprocess
import sys

import pytest
from typer.testing import CliRunner

from pyggml.cli import app


@pytest.fixture
def cli():
    """Runs a command in this process, and checks its exit status."""

    def invoke(*args, status=0):
        result = CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return result

    return invoke


@pytest.fixture
def process():
    """Runs a command as its own process, for what needs a real stdin."""

    def run(*args, input):
        command = [sys.executable, "-m", "pyggml", *map(str, args)]
        return subprocess.run(command, input=input, capture_output=True, encoding="utf-8", timeout=300, check=False)

    return run
