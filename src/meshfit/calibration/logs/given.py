"""What a log leaves unsaid, and the user's flags say."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from meshfit.calibration.rows import Columns, Logged, Run, plain_cell
from meshfit.errors import MeshfitError, did_you_mean, nearest
from meshfit.model.source import at_revision
from meshfit.table import column_name

_ASKED = {"model": "--model", "device": "--device"}


class Given(NamedTuple):
    plan: Path | None
    cells: dict[str, str]  # By the columns of a file of runs.

    @classmethod
    def of(
        cls,
        plan: Path | None = None,
        model: str | None = None,
        device: str | None = None,
        settings: Sequence[str] = (),
        revision: str | None = None,
    ) -> Self:
        if revision is not None and not model:
            raise MeshfitError("--revision is that of --model. Add --model, or drop it.")
        model = model and at_revision(model, revision)
        cells = {name: cell for name, cell in (("model", model), ("device", device)) if cell}
        for setting in settings:
            name, _, cell = setting.partition("=")
            if not cell.strip():
                raise MeshfitError(f"--set {setting}: give a column and its value, as in tp=8.")
            cells[column_name(name)] = cell.strip()
        return cls(plan, cells)

    def run(
        self,
        where: str,
        path: Path,
        kind: Columns,
        said: Mapping[str, object],
        measured: Mapping[str, object],
        logged: Logged,
        warnings: Sequence[str] = (),
    ) -> Run[Any, Any]:
        """The flags overrule what the log `said`. A whole plan leaves them only the load."""
        known = kind.settings.model_fields
        for name in self.cells:
            if name not in known:
                hint = did_you_mean(nearest(name, known)[:1])
                raise MeshfitError(f"--set {name}: {where} has no such setting.{hint}")
            if logged.plan and name not in kind.beside_a_plan:
                flag = _ASKED.get(name, f"--set {name}")
                raise MeshfitError(f"{where} has a plan, which {flag} contradicts. Drop the flag.")
        cells = {name: cell for name, cell in said.items() if cell is not None}
        cells |= {name: plain_cell(name, cell, kind, False) for name, cell in self.cells.items()}
        if plan := logged.plan:
            cells |= {"model": "its plan's", "device": plan.cluster.device_types[0].id}
        if lacking := [name for name in (*_ASKED, *kind.required) if name not in cells]:
            flags = " ".join(
                f"{_ASKED[n]} ..." if n in _ASKED else f"--set {n}=..." for n in lacking
            )
            raise MeshfitError(
                f"{where} does not state its {' or '.join(lacking)}. Give the --plan that was run, "
                f"or {flags}, with --set for such settings as tp=8."
            )
        settings = kind.settings.parse(cells, where)
        figures = kind.measured.parse({"source": str(path), **measured}, where)
        notes = (*(f"{where}: {each}" for each in warnings), *kind.warn(settings))
        name = where.replace(str(path), path.resolve().name)
        return Run(name, where, Path(), settings, figures, notes, logged)
