"""A file of training runs: one job and layout a row, with what was measured of it."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from meshfit.errors import MeshfitError, did_you_mean, nearest
from meshfit.hardware.cluster import MAX_DEVICES, NetworkKind
from meshfit.table import Row, has_decimal_commas, plain_decimal, plain_whole, read_table
from meshfit.training.engine import Option, engine_names
from meshfit.training.job import Zero
from meshfit.training.layout import ContextKind, Schedule
from meshfit.values import Count, Index, Positive, Precision, Value

REQUIRED = ("model", "device", "seq_len", "global_batch")
_TEXT = ("id", "source", "sweep", "model", "note", "layers_per_stage", "device")
_DECIMALS = ("step_s", "peak_memory_gib", "node_network_gbps")
_WHOLE = (
    *("year", "devices", "devices_per_node", "seq_len", "global_batch", "micro_batch", "zero"),
    *("dp", "tp", "pp", "cp", "ep", "expert_tp", "virtual_stages"),
)
_OTHER_NAMES = {
    "framework": {
        "megatron-lm": "megatron",
        "megatron-core": "megatron",
        "megatron-bridge": "megatron",
        "megatron-deepspeed": "deepspeed",
        "nemo": "megatron",
        "fsdp2": "fsdp",
    },
    "network": {"ib": "infiniband", "tcp": "ethernet", "omnipath": "omni-path"},
    "precision": {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "mxfp8": "fp8"},
    "schedule": {"afab": "gpipe", "zb": "zero-bubble", "zbv": "zero-bubble"},
    "attention": {"fused": "flash", "sdpa": "flash", "eager": "unfused"},
}
_BLANKS = ("-", "n/a", "na", "nan", "null", "#n/a")


def _words(value: object) -> object:
    return re.findall(r"[^\s,;/]+", value) if isinstance(value, str) else value


class Settings(Value):
    """The columns that a prediction may depend on."""

    framework: str = "other"
    year: Annotated[Count, Field(ge=2000, le=2100)] | None = None
    model: str
    device: str
    devices: Annotated[Count, Field(le=MAX_DEVICES)] | None = None
    devices_per_node: Count | None = None
    node_network_gbps: Positive | None = None
    network: NetworkKind | None = None
    precision: Precision | None = None
    seq_len: Count
    global_batch: Count
    micro_batch: Count | None = None
    dp: Count | None = None
    tp: Count | None = None
    pp: Count | None = None
    cp: Count | None = None
    cp_kind: ContextKind | None = None
    ep: Count | None = None
    expert_tp: Count | None = None
    virtual_stages: Count | None = None
    layers_per_stage: Annotated[tuple[Index, ...] | None, BeforeValidator(_words)] = None
    schedule: Schedule | None = None
    zero: Zero | None = None
    sequence_parallel: bool | None = None
    recompute: str | None = None
    attention: Literal["flash", "unfused"] | None = None
    compiled: bool | None = None
    offload: str | None = None
    options: Annotated[
        tuple[Literal[Option, "shard-in-node"], ...] | None, BeforeValidator(_words)
    ] = None
    memory_kind: Literal["allocated", "reserved", "device"] = "allocated"


class Measured(Value):
    """The columns that only checks and fits read."""

    source: str
    sweep: str | None = None
    outcome: Literal["ok", "oom"] | None = None
    step_s: Positive | None = None
    peak_memory_gib: Positive | None = None

    @property
    def fitted(self) -> bool | None:
        """Whether it fitted in memory, if that is known."""
        if self.outcome:
            return self.outcome == "ok"
        return True if self.step_s or self.peak_memory_gib else None


class Run(NamedTuple):
    id: str
    where: str
    folder: Path  # What `model` is relative to.
    settings: Settings
    measured: Measured
    warnings: tuple[str, ...] = ()


class BadRow(NamedTuple):
    id: str
    error: str


def read_runs(paths: Sequence[Path]) -> list[Run | BadRow]:
    return [run for path in paths for run in _read_file(path)]


def _read_file(path: Path) -> list[Run | BadRow]:
    columns, rows, delimiter = read_table(path, REQUIRED)
    known = {*Settings.model_fields, *Measured.model_fields, *_TEXT}
    for name in set(columns) - known:
        # Passed over, a misspelt column would silently take its default.
        if near := nearest(name, Settings.model_fields.keys() - columns, cutoff=0.85):
            raise MeshfitError(f"{path}: unknown column {name}. Did you mean {near[0]}?")
    if not rows:
        raise MeshfitError(f"{path} has a header but no runs. Add a row for each.")
    decimals = [row.cells[name] for row in rows for name in _DECIMALS if name in row.cells]
    comma = has_decimal_commas(decimals, delimiter)
    found: list[Run | BadRow] = []
    for row in rows:
        name = row.cells.get("id", f"{path.stem}:{row.line}")
        try:
            found.append(_run(name, row, path, comma))
        except MeshfitError as error:
            found.append(BadRow(name, str(error)))
    return found


def _run(name: str, row: Row, path: Path, decimal_comma: bool) -> Run:
    where = f"{path}, line {row.line}"
    if row.surplus:
        raise MeshfitError(
            f"{where}: more cells than the header has. Quote those with a separator."
        )
    cells = {
        k: _plain(k, v, decimal_comma) for k, v in row.cells.items() if v.lower() not in _BLANKS
    }

    def among(fields: Mapping[str, object]) -> dict[str, str]:
        return {key: value for key, value in cells.items() if key in fields}

    settings = Settings.parse(among(Settings.model_fields), where)
    measured, warnings = Measured(source=path.stem), []
    for column, cell in among(Measured.model_fields).items():
        ran_out = column in _DECIMALS and cell.lower() == "oom"
        try:  # A prediction stands whatever was measured.
            change = {"outcome": "oom"} if ran_out else {column: cell}
            measured = Measured.parse(measured.model_dump() | change, where)
        except MeshfitError as error:
            warnings.append(f"{error} It was taken as blank.")
    if settings.framework not in engine_names():
        hint = did_you_mean(nearest(settings.framework, engine_names(), 0.8)[:1])
        warnings.append(
            f"The engine {settings.framework} is unknown, so a typical one stands in.{hint}"
        )
    return Run(name, where, path.parent, settings, measured, tuple(warnings))


def _plain(column: str, cell: str, decimal_comma: bool) -> str:
    """The cell without a spreadsheet's letter case, digit groups and decimal comma."""
    if column in _TEXT:
        return cell
    if column in _WHOLE:
        return plain_whole(cell)
    if column in _DECIMALS:
        return plain_decimal(cell, decimal_comma)
    cell = cell.lower().replace("_", "-")
    cell = cell.replace(" ", "-") if column in _OTHER_NAMES else cell
    return _OTHER_NAMES.get(column, {}).get(cell, cell)
