"""Expands `~` in the words of the command line, before any command reads them."""

import re
from collections.abc import Iterator
from typing import Any

from typer.core import TyperGroup

from meshfit.files import expanded

# A flag and its value in one word: `--out=x`, `-o=x` or `-ox`.
_JOINED = re.compile(r"(--[^=]+=|-o=?)(.+)", re.DOTALL)


class ExpandingGroup(TyperGroup):
    """The root command. A shell leaves `~` alone in `--out=~/run` and in quotes, so we do it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, [new for word in args for new in _expand(word)])


def _expand(word: str) -> Iterator[str]:
    if joined := _JOINED.fullmatch(word):
        flag, value = joined.groups()
        # The parser would take the `=` of `-o=x` for the start of the file's name.
        yield ("-o" if flag == "-o=" else flag) + expanded(value)
    else:
        yield expanded(word)
