"""Takes the columns that a trace needs out of a CSV or JSON file, as text."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from meshfit.errors import MeshfitError
from meshfit.serving.traffic.columns import bare, choose, lacking
from meshfit.table import read_sheet, split_table

_Rows = Iterator[tuple[int, Sequence[Any]]]
_BETWEEN = r"(?:[\s,\ufeff]|(?:#|//|```).*)*+"  # What may stand between JSON values.
_JSON = re.compile(_BETWEEN + r"(\{|\[\s*[{\]])")
_NOT_TEXT = {"PK\x03\x04": "a workbook or a zip archive", "PAR1": "a Parquet file"}


class Column(NamedTuple):
    heading: str
    cells: list[str]
    source: str  # The file, and the word for a row: `trace.csv, line`.
    rows: list[int]  # Each cell's.
    delimiter: str

    def error(self, index: int, problem: str) -> MeshfitError:
        cell = repr(self.cells[index][:60]) if self.cells[index] else "a blank"
        return MeshfitError(f"{self.source} {self.rows[index]}, {self.heading}: {cell} {problem}")


class Cells(NamedTuple):
    headings: list[str]  # All that the file has.
    time: Column
    input_tokens: Column
    output_tokens: Column
    prefixes: Column | None


def read_cells(path: Path, named: Sequence[str | None]) -> Cells:
    text = read_sheet(path)
    if not text or text.isspace():
        raise MeshfitError(f"{path} is empty. Check the path.")
    if (kind := _NOT_TEXT.get(text[:4])) or text.count("\0", 0, 1000) > 2:
        raise MeshfitError(f"{path} is {kind or 'not text'}. Save the trace as CSV or JSONL.")
    if _JSON.match(text):
        (headings, rows, word), delimiter = _split_json(text, path), ","
    else:
        headings, rows, delimiter = split_table(text, path, lambda found: lacking(found, named))
        word = "line"
    places = choose(headings, named, path)
    width, numbers, table = len(headings), [], []
    for number, cells in rows:
        if len(cells) != width:
            if any(cell.strip() for cell in cells[width:]):
                raise MeshfitError(
                    f"{path}, line {number} has more cells than the header. "
                    f"Put quotes around any cell that holds {delimiter!r}."
                )
            cells = [*cells, *[""] * width]
        numbers.append(number)
        table.append(cells)
    if table and str(table[-1][places[0]]).strip().lower() in ("total", "totals", "sum"):
        del numbers[-1], table[-1]

    def column(at: int) -> Column:
        cells = ["" if row[at] is None else str(row[at]).strip() for row in table]
        return Column(headings[at].strip(), cells, f"{path}, {word}", numbers, delimiter)

    time, inputs, outputs = map(column, places)
    names = list(map(bare, headings))
    if names[places[0]] == "time" and "date" in names and ":" in "".join(time.cells[:1]):
        days = column(names.index("date")).cells
        time = time._replace(cells=list(map(" ".join, zip(days, time.cells, strict=True))))
    prefixes = column(names.index("hashids")) if "hashids" in names else None
    return Cells(headings, time, inputs, outputs, prefixes)


def _split_json(text: str, path: Path) -> tuple[list[str], _Rows, str]:
    """The keys, each request's number and values, and the word for that number."""
    found, word = list(_json_values(text, path)), "line"
    if len(found) == 1:
        whole = found[0][1]
        inner = whole.values() if isinstance(whole, dict) else [whole]
        lists = [each for each in inner if isinstance(each, list) and dict in map(type, each)]
        if len(lists) == 1 or whole == []:
            found, word = list(enumerate(lists[0] if lists else [], 1)), "item"
    if not found:
        raise MeshfitError(f"{path} has no requests. Check the path.")
    records = []
    for number, record in found:
        if not isinstance(record, dict):
            raise MeshfitError(f"{path}, {word} {number} is not a JSON object. Mend or remove it.")
        records.append((number, _flat(record) if dict in map(type, record.values()) else record))
    keys = list({key: None for _, record in records for key in record})
    return keys, ((number, list(map(record.get, keys))) for number, record in records), word


def _json_values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each value and its first line, however the values are laid out."""
    decode, start = json.JSONDecoder().raw_decode, re.compile(_BETWEEN + "(.)")
    line, counted, end = 1, 0, 0
    while found := start.match(text, end):
        line, counted = line + text.count("\n", counted, found.start(1)), found.start(1)
        try:
            value, end = decode(text, counted)
        except json.JSONDecodeError as error:
            # A line that was cut short is noticed only on the next one.
            cut = error.lineno == line + 1 and error.colno == 1
            raise MeshfitError(
                f"{path}, line {line if cut else error.lineno}: not valid JSON ({error.msg}). "
                "Mend or remove it."
            ) from error
        yield line, value


def _flat(record: dict[str, Any]) -> dict[str, Any]:
    """`{"usage": {"prompt_tokens": 5}}` as `{"usage.prompt_tokens": 5}`."""
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": each for inner, each in _flat(value).items()}
        else:
            flat[key] = value
    return flat
