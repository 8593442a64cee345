"""Reads a CSV file as spreadsheets save it."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence, Sized
from pathlib import Path

from meshfit.errors import MeshfitError
from meshfit.files import read_up_to

_DELIMITERS = ",;\t|"
_MOST_BYTES = 4_000_000_000
_MOST_TITLE_ROWS = 20
_MOST_TITLE_CHARS = 100_000
_GROUPED = r"[1-9]\d{0,2}(?:[%s]\d{3})+"


def column_name(heading: str) -> str:
    """`Global Batch ` and `global-batch` both give `global_batch`."""
    return re.sub(r"[\W_]+", "_", heading.lower()).strip("_")


def read_sheet(path: Path) -> str:
    # Excel may save in a local code page, but only free text has letters outside ASCII.
    refusal = f"{path} is over {_MOST_BYTES / 1e9:g} GB. Keep only some of its rows."
    return read_up_to(path, _MOST_BYTES, refusal)


def split_table(
    text: str, path: Path, lacking: Callable[[list[str]], Sized]
) -> tuple[list[str], Iterator[tuple[int, list[str]]], str]:
    """The headings, each row's line and cells, and the delimiter.

    The header is the first line that lacks no column, or else the widest that lacks the fewest.
    """
    *top, _ = f"{text[:_MOST_TITLE_CHARS]}\n".split("\n", _MOST_TITLE_ROWS)
    tries = [(line.split(d), number, d) for number, line in enumerate(top) for d in _DELIMITERS]
    fewest = min(len(lacking(cells)) for cells, *_ in tries)
    best = [each for each in tries if len(lacking(each[0])) == fewest]
    _, skipped, delimiter = max(best, key=lambda each: len(each[0])) if fewest else best[0]
    rows = _rows(text.split("\n", skipped)[-1], skipped, delimiter, path)
    return next(rows)[1], rows, delimiter


def _rows(text: str, skipped: int, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """The header, then the rows that are not blank, a comment or the header again."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    try:
        headings = next(reader, [])
        yield skipped + 1, headings
        columns = list(map(column_name, headings))
        for cells in reader:
            joined = "".join(cells).strip()
            # Most rows start with a number, and are spared the slow comparison.
            if joined[:1].isdigit() or (
                joined
                and not joined.startswith(("# ", "```"))
                and list(map(column_name, cells)) != columns
            ):
                yield skipped + reader.line_num, cells
    except csv.Error as error:
        raise MeshfitError(f"{path} is not a CSV file ({error}). Save it as CSV.") from error


def has_decimal_commas(numbers: Sequence[str], delimiter: str) -> bool:
    """Told by a number that can be read only one way, or else by the file's delimiter."""
    for number in numbers:
        if (mark := re.search(r"([.,])\d*(?:[eE][-+]?\d+)?$", number)) and not re.fullmatch(
            _GROUPED % mark[1], number
        ):
            return mark[1] == ","
    return delimiter != "," and any("," in number for number in numbers)


def plain_whole(cell: str) -> str:
    """A whole number without a spreadsheet's digit groups and empty fraction."""
    cell = re.sub(r"[.,]0{1,2}$", "", cell)
    return re.sub(r"\D", "", cell) if re.fullmatch(_GROUPED % r".,'\s", cell) else cell


def plain_decimal(cell: str, decimal_comma: bool) -> str:
    """A number without its digit groups, and with a decimal point."""
    point, group = (",", ".") if decimal_comma else (".", ",")
    whole, mark, fraction = cell.partition(point)
    if re.fullmatch(_GROUPED % rf"{group}'\s", whole):
        whole = re.sub(r"\D", "", whole)
    return f"{whole}.{fraction}" if mark else whole
