from typing import Annotated, Any

import typer

from meshfit.cli import options as shared
from meshfit.cli.data_flags import takes_data_flags


@takes_data_flags
def data(
    model: shared.Model,
    show: Annotated[int, typer.Option(min=0, metavar="N", help="Show the first N samples.")] = 3,
    seq_len: Annotated[
        int | None,
        typer.Option(
            min=2,
            metavar="N",
            help="The most tokens in a sample.",
            show_default="1,024 or the model's context",
        ),
    ] = None,
    revision: shared.Revision = None,
    as_json: shared.Json = False,
    debug: shared.Debug = False,
    **data_flags: Any,
) -> None:
    """Show what `train` would train on: the files, the counts, and samples with their labels."""
    from meshfit.model.source import at_revision
    from meshfit.report.data import data_json, show_data
    from meshfit.report.run import RunDisplay
    from meshfit.report.text import make_console
    from meshfit.runtime import inspect_data
    from meshfit.runtime.data.options import DataOptions

    options = DataOptions.from_flags(**data_flags)
    with RunDisplay(make_console(stderr=as_json)) as display:
        overview = inspect_data(at_revision(model, revision), options, seq_len, show, display)
    if as_json:
        shared.print_json(data_json(overview))
    else:
        show_data(make_console(), overview)
