"""Joining a Ray cluster, or starting a private one."""

import logging
import os
import socket
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from sennit.checkpoint.files import one_line
from sennit.errors import InvalidArgumentError, SennitError
from sennit.jobs.extras import need_extra
from sennit.system import default_threads

_CONNECT_SECONDS = 5
_ADVICE = "check that `ray start --head` runs there, or use --ray local"


def prepare(address: str) -> None:
    """Call this before importing Ray, which reads its settings then."""
    need_extra("ray", "--ray", "ray", "pyarrow", "pandas")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # or its C++ side logs among the rows' errors
    if address == "local":
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on every system, keeps Ray on loopback
    elif address != "auto":
        _check_reachable(address)


def _check_reachable(address: str) -> None:
    """Ray itself would retry for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or "/" in address:
        raise InvalidArgumentError(
            f"--ray is {address!r}; expected local, auto or the head's HOST:PORT, run from one of its nodes"
        )
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise SennitError(f"can't reach a Ray cluster at {address} ({one_line(error)}); {_ADVICE}") from None


def without_dashboard() -> AbstractContextManager[Any]:
    """While this holds, a new head node starts no dashboard process.

    Ray has no switch for that. With the dashboard and usage statistics both off it still starts the
    process, which then asks the clouds' metadata addresses where it is.
    """
    return mock.patch("ray._private.node.Node.start_api_server")


def connect(address: str) -> None:
    import ray

    local = {"num_cpus": default_threads(), "num_gpus": 0, "include_dashboard": False}
    options: dict[str, Any] = local if address == "local" else {}
    try:
        with without_dashboard():
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except Exception as error:  # Ray's have no common base
        raise SennitError(
            f"can't use the Ray cluster {address} ({one_line(error):.300}); {_ADVICE}"
        ) from None
