"""`--config`: a TOML file of flags."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer

from sennit.cli.advice import advise
from sennit.cli.command import UsageError, long_flags

_LISTS = ("model-aliases", "allowed-hosts", "allowed-origins", "hidden-states-layers")


def _read(ctx: typer.Context, path: Path | None) -> None:
    """The file gives defaults, so the command line and the environment win over it."""
    if path is None:
        return
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as that") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f'{path} is not TOML ({error}); write lines such as host = "127.0.0.1"') from None
    flags = {name: option for name, option in long_flags(ctx.command).items() if name != "config"}
    defaults: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("_", "-")
        if isinstance(value, dict):
            raise UsageError(f"{path} has a table [{key:.60}]; put its keys at the top, with no heading")
        if name != "model" and name not in flags:
            raise UsageError(f"{path} has an unknown key {key!r:.60}: {advise(key, flags, '')}")
        if isinstance(value, list) and name not in _LISTS:
            raise UsageError(f"{path} sets {key} to a list; expected one value")
        if option := flags.get(name):
            if isinstance(value, bool) != option.is_flag:
                expected = "true or false" if option.is_flag else "a number or text"
                raise UsageError(f"{path} sets {key} to {value!r:.60}; expected {expected}")
            value = not value if f"--{name}" in option.secondary_opts else value
        parameter = str(option.name) if option else name
        if parameter in defaults:
            raise UsageError(f"{path} sets {parameter} twice, in two spellings; keep one")
        defaults[parameter] = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    ctx.default_map = defaults


ConfigFile = Annotated[
    Path | None,
    typer.Option(callback=_read, is_eager=True, help="A TOML file of these flags, and maybe the model."),
]
