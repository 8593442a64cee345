"""Flags that several commands share."""

import json
from typing import Annotated, Any

import typer

_PINS = "Pins: fix part of the layout, and the search fills in the rest"


def _pin(text: str, metavar: str = "N") -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel=_PINS, show_default=False)


MODEL_HELP = "A Hugging Face id, a folder or a config.json."
CLUSTER_HELP = "local, 64xh100-sxm, 16xa100+16xh100, 4xp5.48xlarge or a TOML file."

Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show the traceback of an error.")]
Nproc = Annotated[int | None, typer.Option(min=1, metavar="N", help="Exactly N local ranks.")]
NetworkGbps = Annotated[
    float | None, typer.Option(metavar="N", help="A whole node's network, in Gbit/s.")
]

Dp = Annotated[int | None, _pin("Data-parallel replicas.")]
Tp = Annotated[int | None, _pin("Tensor-parallel width.")]
Pp = Annotated[int | None, _pin("Pipeline stages.")]
Cp = Annotated[int | None, _pin("Context-parallel width; only 1.")]
Ep = Annotated[int | None, _pin("Expert-parallel width; only 1.")]
Zero = Annotated[int | None, _pin("ZeRO level.", "0-3")]
MicroBatch = Annotated[int | None, _pin("Full samples in one replica's micro-batch.")]
Recompute = Annotated[str | None, _pin("Layers of each stage to recompute.", "none|full|N")]
Schedule = Annotated[str | None, _pin("The pipeline's schedule.", "1f1b")]
Offload = Annotated[str | None, _pin("State kept off the device.", "none")]


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2, allow_nan=False))
