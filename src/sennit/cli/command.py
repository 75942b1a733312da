"""Commands that name what to use in place of an unknown command or flag, and whose help is in groups."""

import re
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from sennit.cli.advice import OTHER_COMMANDS, advise


class UsageError(typer.TyperException):
    exit_code = 2


def long_flags(command: Any) -> dict[str, TyperOption]:
    """By each spelling, without its dashes."""
    return {
        flag.removeprefix("--"): option
        for option in command.params
        if isinstance(option, TyperOption)
        for flag in (*option.opts, *option.secondary_opts)
    }


class Group(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if advice := OTHER_COMMANDS.get(args[0]):
            raise UsageError(f"sennit has no command {args[0]}: {advice}")
        return super().resolve_command(ctx, args)


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Typer would take llama.cpp's `-hf` for `-h -f`, so unknown flags are found before it looks."""
        flags, words = long_flags(self), iter(args)
        for word in words:
            if word == "--":
                break
            name, has_value, _ = word.partition("=")
            if name.startswith("--") and (option := flags.get(name[2:])):
                if not (has_value or option.is_flag):
                    next(words, None)
            elif re.fullmatch(r"--?[A-Za-z][\w.-]*", name) and name not in ctx.help_option_names:
                raise UsageError(f"sennit {self.name} has no flag {name:.60}: {advise(name, flags, '--')}")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                title = (
                    (parameter.rich_help_panel or "Options")
                    if isinstance(parameter, TyperOption)
                    else "Arguments"
                )
                groups.setdefault(title, []).append(record)
        for title, records in groups.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        formatter.write(f"\nExample:\n  sennit {self.name} {self.epilog}\n")
