import os
import sys
from unittest import mock

import pytest

from sennit.cli import main


@pytest.fixture
def sennit(capsys):
    """Runs a command in this process, and returns its exit status and its lines on standard error."""

    def run(*arguments):
        capsys.readouterr()
        argv = ["sennit", *map(str, arguments)]
        with (
            mock.patch.dict(os.environ),
            mock.patch.object(sys, "argv", argv),
            pytest.raises(SystemExit) as end,
        ):
            main()
        return end.value.code or 0, capsys.readouterr().err.splitlines()

    return run
