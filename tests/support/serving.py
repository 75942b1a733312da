"""A `sennit serve` command as a user would start it."""

import re
import subprocess
from contextlib import contextmanager


@contextmanager
def serving(command, **options):
    """Yields the URL of the API, on a free port. Afterwards SIGTERM must end the server cleanly."""
    with subprocess.Popen([*command, "--port=0"], stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            log = ""
            while not (found := re.search(r"http://127\.0\.0\.1:\d+/v1", log)):
                log += (line := process.stderr.readline())
                assert line, log
            yield found[0]
            process.terminate()
            assert process.wait(120) == 0, process.stderr.read()
        finally:
            process.kill()
