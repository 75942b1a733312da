"""A program that was written against the release keeps working. released.json is that release's interface."""

import json
import pkgutil
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

from tests.compat import surface
from tests.docs.manual import PAGES

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())
_RAY_MODULES = ("ray", "ray.serve", "ray.serve.config", "ray.serve.experimental.consistent_hash_router")


@pytest.fixture
def importable_ray():
    """Only the slow tests install Ray, and reading a signature doesn't need the real one."""
    stand_ins = {} if find_spec("ray") else {name: mock.MagicMock() for name in _RAY_MODULES}
    sys.modules.update(stand_ins)
    yield
    for name in (*stand_ins, "sennit.jobs.actor", "sennit.jobs.serve") if stand_ins else ():
        sys.modules.pop(name, None)


def positional(parameters):
    return parameters[: parameters.index("*")] if "*" in parameters else parameters


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_released_name_takes_the_same_calls(name, importable_ray):
    now = surface.members(pkgutil.resolve_name(name))
    for member, before in RELEASED["names"][name].items():
        assert set(before) - {"*"} <= set(now[member]), member
        assert positional(now[member])[: len(positional(before))] == positional(before), member
        assert all("=" in added for added in set(now[member]) - {"*", *before}), member


@pytest.mark.parametrize(("section", "describe"), [("flags", surface.flags), ("served", surface.served)])
def test_released_flags_routes_and_fields_remain(section, describe):
    now = describe()
    for name, before in RELEASED[section].items():
        assert set(before) <= set(now[name]), name


def test_one_page_lists_every_public_name_command_and_route():
    text = PAGES["compatibility"].read_text()
    rows = {line.split("`")[1]: line for line in text.splitlines() if line.startswith("| `")}
    for module, _, name in (entry.partition(":") for entry in surface.public_names()):
        assert f"`{name}`" in rows[module], (module, name)
    routes = [route for route in surface.served() if " /" in route]
    assert [name for name in (*surface.flags(), *routes) if f"`{name}`" not in text] == []
