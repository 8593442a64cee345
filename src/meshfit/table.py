"""Reads a CSV file as spreadsheets save it."""

import csv
import io
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from meshfit.errors import MeshfitError
from meshfit.files import open_text

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 20
_GROUPED = r"[1-9]\d{0,2}(?:[%s]\d{3})+"


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # Those that are not blank, by their column's name.
    # Cells beyond the header's columns, which mean that the row has slipped.
    surplus: bool


def column_name(heading: str) -> str:
    """`Global Batch ` and `global-batch` both give `global_batch`."""
    return re.sub(r"[\W_]+", "_", heading.lower()).strip("_")


def read_table(path: Path, required: Collection[str]) -> tuple[list[str], list[Row], str]:
    """The columns, the rows and the delimiter. The header is the first line with `required`."""
    # Excel may save in a local code page, but only free text has letters outside ASCII.
    with open_text(path, errors="replace") as file:
        text = file.read()
    try:
        header_line, delimiter = _find_header(text, required, path)
        reader = csv.reader(
            io.StringIO(text.split("\n", header_line)[-1]),
            delimiter=delimiter,
            skipinitialspace=delimiter != "\t",
        )
        columns = list(map(column_name, next(reader)))
        if twice := [name for name in columns if name and columns.count(name) > 1]:
            raise MeshfitError(f"{path} has two columns named {twice[0]}. Remove one.")
        rows = []
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            repeats_header = list(map(column_name, cells)) == columns
            if any(cells) and not repeats_header and not cells[0].startswith("# "):
                filled = {name: cell for name, cell in zip(columns, cells, strict=False) if cell}
                rows.append(Row(header_line + reader.line_num, filled, any(cells[len(columns) :])))
    except csv.Error as error:
        raise MeshfitError(f"{path} is not a CSV file ({error}). Save it as CSV.") from error
    return columns, rows, delimiter


def _find_header(text: str, required: Collection[str], path: Path) -> tuple[int, str]:
    def lacks(line: str, delimiter: str) -> list[str]:
        names = set(map(column_name, line.split(delimiter)))
        return [name for name in required if name not in names]

    lines = text.split("\n", _MOST_TITLE_ROWS)[:_MOST_TITLE_ROWS]
    tries = ((lacks(line, d), number, d) for number, line in enumerate(lines) for d in _DELIMITERS)
    missing, number, delimiter = min(tries, key=lambda found: len(found[0]))
    if missing:
        raise MeshfitError(f"{path} has no column {' or '.join(missing)}. Add it to the header.")
    return number, delimiter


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
