"""The console, and how numbers and tables look on it."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

_PIPED_WIDTH = 160


def make_console(stderr: bool = False) -> Console:
    """Names and paths are the user's own text, so nothing printed is read as markup."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    return console


def say(console: Console, text: str, style: str | None = None) -> None:
    """A sentence, which the terminal wraps, so that it stays one line for `grep`."""
    console.print(text, style=style, soft_wrap=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], left: int = 0) -> Table:
    """The first `left` columns are text; the others are numbers."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False)
    for index, header in enumerate(headers):
        made.add_column(header, justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        made.add_row(*("-" if cell is None else str(cell) for cell in row))
    return made


def figure(value: float | None) -> str:
    """Three significant digits, or all the whole ones, and never an exponent."""
    if value is None:
        return "-"
    digits = next((d for d, least in enumerate((100, 10, 1, 0.1)) if abs(value) >= least), 4)
    return f"{value:,.{digits if value else 0}f}"


def count(value: float) -> str:
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{figure(value / size)}{letter}"
    return figure(value)
