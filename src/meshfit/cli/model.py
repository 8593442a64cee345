from typing import Annotated

import typer

from meshfit.cli.options import MODEL_HELP, Debug, Json, print_json


def model(
    name: Annotated[str | None, typer.Argument(metavar="[MODEL]", help=MODEL_HELP)] = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Show a model's sizes. Without MODEL, list the models that need no network."""
    from meshfit.model.source import catalogue, load_model
    from meshfit.report.model import model_json, show_model, show_models
    from meshfit.report.text import make_console
    from meshfit.runtime import find_reader

    if name is None and as_json:
        print_json({"models": [model_json(load_model(each)) for each in catalogue()]})
    elif name is None:
        show_models(make_console(), map(load_model, catalogue()))
    elif as_json:
        print_json(model_json(load_model(name, find_reader())))
    else:
        show_model(make_console(), load_model(name, find_reader()))
