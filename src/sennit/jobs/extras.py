"""Optional dependencies."""

from importlib.util import find_spec

from sennit.errors import SennitError


def need_extra(extra: str, purpose: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise SennitError(
                f"{purpose} needs {module}, which is not installed; run: pip install 'sennit[{extra}]'"
            )
