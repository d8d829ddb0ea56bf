import subprocess
import sys

import pytest

SPEAK = "; log = logging.getLogger('pyggml.api'); log.info('i'); log.warning('w'); log.error('e')"


@pytest.mark.parametrize(
    ("setup", "shown"), [("pass", "e\n"), ("logging.basicConfig(level='INFO', format='%(message)s')", "i\nw\ne\n")]
)
def test_only_errors_are_printed_until_logging_is_set_up(setup, shown):
    command = [sys.executable, "-c", f"import logging, pyggml; {setup}{SPEAK}"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr == shown
