"""The flags that describe traffic. A command names them as `load_traffic` does."""

from pathlib import Path
from typing import Annotated, Any

import typer

_PANEL = "Traffic: a trace, or a rate and two lengths"


def _flag(text: str, metavar: str = "N", default: str | bool = False) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel=_PANEL, show_default=default)


Trace = Annotated[
    Path | None, _flag("A CSV or JSONL file of arrival times and two lengths.", "FILE")
]
Rate = Annotated[float | None, _flag("Requests a second. A trace is rescaled to it.")]
InputTokens = Annotated[int | None, _flag("Tokens in each prompt, without a trace.")]
OutputTokens = Annotated[int | None, _flag("Tokens in each answer, without a trace.")]
Burstiness = Annotated[
    float | None, _flag("As in vLLM's benchmark: 1 is Poisson, and less is burstier.", "N", "1")
]
Requests = Annotated[int | None, _flag("How many to make, or to take from the trace's start.")]
Seed = Annotated[int, _flag("Of the arrivals, without a trace.", "N", True)]
TimeUnit = Annotated[
    str | None, _flag("Of the trace's times: s, ms, us, ns, min, h, days.", "UNIT")
]
DateOrder = Annotated[str | None, _flag("Of the trace's dates: dmy, mdy or ymd.", "ORDER")]
Columns = Annotated[
    str | None, _flag("The trace's columns, if their names are unusual.", "TIME,INPUT,OUTPUT")
]
