"""The frame that every report shares, and the parts that its templates lay out."""

from collections.abc import Sequence
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

NO_PRICE = "the cluster has no price"


class Headline(NamedTuple):
    label: str
    value: str
    unit: str = ""
    note: str = ""


class Key(NamedTuple):
    """One entry of a legend. Legends are HTML, which wraps where a drawing would shrink."""

    label: str
    colour: str
    value: str = ""
    shape: str = "box"  # Or "line", "dashes", "dot" or "ring".


class Pictures(NamedTuple):
    """Drawings that stand side by side, over one legend."""

    drawings: list[Markup]
    keys: list[Key]


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]
    chosen: int | None = None  # The row that the rest of the report is about.

    def with_column(self, header: str, cells: Sequence[object]) -> "Table":
        rows = [[*row, cell] for row, cell in zip(self.rows, cells, strict=True)]
        return self._replace(headers=[*self.headers, header], rows=rows)


def render(template: str, **content: object) -> str:
    environment = Environment(
        loader=PackageLoader("meshfit.report.html"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(template).render(content)
