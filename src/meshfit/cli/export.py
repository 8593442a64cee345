import sys
from pathlib import Path
from typing import Annotated

import typer

from meshfit.cli import options


def export(
    plan: Annotated[
        Path,
        typer.Argument(
            metavar="PLAN", help="A file from `meshfit plan train -o` or `plan serve -o`."
        ),
    ],
    to: Annotated[
        str,
        typer.Option(
            metavar="ENGINE",
            help="To train: megatron, torchtitan, deepspeed, torchrun or slurm. "
            "To serve: vllm, sglang or llama.cpp.",
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write to this file instead.")
    ] = None,
    data: Annotated[
        str | None, typer.Option(help="For a script that runs `meshfit train`: its data.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(help="For a script that runs `meshfit train`: its folder.")
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="For serving: where clients connect. 127.0.0.1 unless given.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(help="For serving: their port. 8000 unless given.")
    ] = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Write a plan as another engine's configuration, or as a script that launches it."""
    from meshfit.export.targets import export_file

    exported = export_file(plan, to, output, data, out, host, port)
    if as_json:
        options.print_json(exported.as_json())
        return
    if output is None:
        sys.stdout.write(exported.content)
    for note in (f"Checked against {exported.checked_against}.", *exported.notes):
        print(note, file=sys.stderr)
