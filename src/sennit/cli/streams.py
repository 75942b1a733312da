"""Standard input, output and error. Text is written as it is, never as markup."""

import codecs
import io
import sys
from collections.abc import Iterator

from sennit.errors import InvalidArgumentError


def print_error(message: str) -> None:
    print("error:", *message.splitlines(), file=sys.stderr)


def stdin_lines() -> Iterator[str]:
    """Lines as they arrive, from UTF-8 or from UTF-16 with a byte order mark, without their endings."""
    if sys.stdin is None:
        return
    with open(sys.stdin.fileno(), "rb", closefd=False) as source:
        is_utf16 = source.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            for line in io.TextIOWrapper(source, encoding="utf-16" if is_utf16 else "utf-8-sig"):
                yield line.removesuffix("\n")
        except UnicodeDecodeError as error:
            raise InvalidArgumentError(
                f"standard input is not UTF-8 or UTF-16 text ({error.reason}); convert it to UTF-8"
            ) from None
