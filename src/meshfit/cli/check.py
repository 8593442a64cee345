from pathlib import Path
from typing import Annotated, Any

import typer

from meshfit.cli import options
from meshfit.cli.pins import takes_pins


@takes_pins
def check(
    model: options.Model,
    revision: options.Revision = None,
    nproc: options.Nproc = None,
    plan: Annotated[Path | None, typer.Option(help="Check this plan file's layout.")] = None,
    precision: Annotated[
        str | None,
        typer.Option(help="fp32, bf16, fp16 or fp8, each at its tolerance.", show_default="fp32"),
    ] = None,
    compile: Annotated[bool | None, typer.Option(help="Compile the blocks.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Of the weights and the tokens.")] = 0,
    as_json: options.Json = False,
    debug: options.Debug = False,
    **pins: Any,
) -> None:
    """Compare a layout's gradients with one process, on a shrunken model. No pins: every axis."""
    flags = dict(locals())

    from meshfit import runtime
    from meshfit.errors import RunError
    from meshfit.report.check import check_failure, checks_json, show_checks
    from meshfit.report.run import RunDisplay
    from meshfit.report.text import make_console
    from meshfit.runtime.run import CheckRequest
    from meshfit.training.job import Pins

    flags["pins"] = Pins.from_flags(**pins)
    request = CheckRequest.from_flags(**{n: flags.get(n) for n in CheckRequest.model_fields})
    console = make_console(stderr=as_json)
    with RunDisplay(console) as display:
        results = runtime.check(request, display)
    if results is None:
        return
    if as_json:
        options.print_json(checks_json(results))
    else:
        show_checks(console, results)
    if failure := check_failure(results):
        raise RunError(failure)
