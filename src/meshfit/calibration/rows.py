"""A file of runs: one a row, with its settings and what was measured of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from meshfit.errors import MeshfitError, nearest
from meshfit.files import exists
from meshfit.model.architecture import Architecture
from meshfit.serving.plan import ServingPlan
from meshfit.serving.replay.record import Replay
from meshfit.table import Row, has_decimal_commas, plain_decimal, plain_whole, read_table
from meshfit.training.plan import Plan
from meshfit.values import Value

S = TypeVar("S", bound=Value)
M = TypeVar("M", bound=Value)
F = TypeVar("F")

_ALWAYS = ("model", "device")
_TEXT = ("id", "source", "sweep", "model", "trace", "note", "layers_per_stage", "device")
_BLANKS = ("-", "n/a", "na", "nan", "null", "#n/a")


class Logged(NamedTuple):
    """What a log knows of its run, beyond the columns."""

    plan: Plan | ServingPlan | None = None
    model: Architecture | None = None
    replay: Replay | None = None


class Run(NamedTuple, Generic[S, M]):
    id: str
    where: str
    folder: Path  # What the model is relative to.
    settings: S  # The columns that a prediction may depend on.
    measured: M  # Those that only checks and fits read.
    warnings: tuple[str, ...] = ()
    logged: Logged | None = None  # None for a row of a table.

    def model_source(self, name: str) -> str:
        """A file beside the runs, or else a hub id."""
        beside = self.folder / name.replace("\\", "/")
        return str(beside) if name.lower().endswith(".json") or exists(beside) else name


class BadRow(NamedTuple):
    id: str
    error: str


class Columns(NamedTuple):
    """Those of one kind of run."""

    settings: type[Value]
    measured: type[Value]
    required: tuple[str, ...]  # Beside the model and the device.
    decimals: tuple[str, ...]
    whole: tuple[str, ...]
    other_names: Mapping[str, Mapping[str, str]]  # By column.
    warn: Callable[[Any], Iterable[str]]  # About the settings.
    beside_a_plan: tuple[str, ...] = ()  # The settings that a whole plan leaves open.

    @property
    def names(self) -> set[str]:
        return {*self.settings.model_fields, *self.measured.model_fields}


def forecast_all(
    runs: Iterable[Run[S, M] | BadRow], forecast: Callable[[Run[S, M]], F]
) -> list[F | BadRow]:
    """A run that cannot be priced gets its own error, and spoils no other."""

    def attempt(run: Run[S, M]) -> F | BadRow:
        try:
            return forecast(run)
        except MeshfitError as error:
            return BadRow(run.id, f"{run.where}: {error}")

    return [run if isinstance(run, BadRow) else attempt(run) for run in runs]


def read_runs(path: Path, kinds: Sequence[Columns]) -> list[Run[Any, Any] | BadRow]:
    columns, rows, delimiter = read_table(path, _ALWAYS)
    kinds = _kinds_in(path, columns, kinds)
    known = {name for kind in kinds for name in kind.names} | set(_TEXT)
    absent = {name for kind in kinds for name in kind.settings.model_fields} - set(columns)
    for name in set(columns) - known:
        # Passed over, a misspelt column would silently take its default.
        if near := nearest(name, absent, cutoff=0.85):
            raise MeshfitError(f"{path}: unknown column {name}. Did you mean {near[0]}?")
    if not rows:
        raise MeshfitError(f"{path} has a header but no runs. Add a row for each.")
    names = [name for kind in kinds for name in kind.decimals]
    decimals = [row.cells[name] for row in rows for name in names if name in row.cells]
    comma = has_decimal_commas(decimals, delimiter)
    found: list[Run[Any, Any] | BadRow] = []
    for row in rows:
        name = row.cells.get("id", f"{path.stem}:{row.line}")
        kind = max(kinds, key=lambda kind: row.cells.keys() >= set(kind.required))
        try:
            found.append(_run(name, row, path, kind, comma))
        except MeshfitError as error:
            found.append(BadRow(name, str(error)))
    return found


def _kinds_in(path: Path, columns: list[str], kinds: Sequence[Columns]) -> list[Columns]:
    if whole := [kind for kind in kinds if set(kind.required) <= set(columns)]:
        return whole
    meant = max(kinds, key=lambda kind: len(kind.names.intersection(columns)))
    missing = [name for name in meant.required if name not in columns]
    raise MeshfitError(f"{path} has no column {' or '.join(missing)}. Add it to the header.")


def _run(name: str, row: Row, path: Path, kind: Columns, decimal_comma: bool) -> Run[Any, Any]:
    where = f"{path}, line {row.line}"
    if row.surplus:
        raise MeshfitError(
            f"{where}: more cells than the header has. Quote those with a separator."
        )
    filled = {key: cell for key, cell in row.cells.items() if cell.lower() not in _BLANKS}

    def among(value: type[Value]) -> dict[str, str]:
        wanted = (key for key in filled if key in value.model_fields)
        return {key: plain_cell(key, filled[key], kind, decimal_comma) for key in wanted}

    settings = kind.settings.parse(among(kind.settings), where)
    measured, warnings = kind.measured.parse({"source": path.stem}), []
    for column, cell in among(kind.measured).items():
        ran_out = column in kind.decimals and cell.lower() == "oom"
        try:  # A prediction stands whatever was measured.
            change = {"outcome": "oom"} if ran_out else {column: cell}
            measured = kind.measured.parse(measured.model_dump() | change, where)
        except MeshfitError as error:
            warnings.append(f"{error} It was taken as blank.")
    return Run(name, where, path.parent, settings, measured, (*warnings, *kind.warn(settings)))


def plain_cell(column: str, cell: str, kind: Columns, decimal_comma: bool) -> str:
    """The cell without a spreadsheet's letter case, digit groups and decimal comma."""
    if column in _TEXT:
        return cell
    if column in kind.whole:
        return plain_whole(cell)
    if column in kind.decimals:
        return plain_decimal(cell, decimal_comma)
    cell = cell.lower().replace("_", "-")
    cell = cell.replace(" ", "-") if column in kind.other_names else cell
    return kind.other_names.get(column, {}).get(cell, cell)
