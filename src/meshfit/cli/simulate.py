from pathlib import Path
from typing import Annotated

import typer

from meshfit.cli import options, traffic


def simulate(
    plan: Annotated[
        Path, typer.Argument(metavar="PLAN", help="A file from `meshfit plan serve -o`.")
    ],
    trace: traffic.Trace = None,
    rate: traffic.Rate = None,
    input_tokens: traffic.InputTokens = None,
    output_tokens: traffic.OutputTokens = None,
    burstiness: traffic.Burstiness = None,
    requests: traffic.Requests = None,
    seed: traffic.Seed = 0,
    time_unit: traffic.TimeUnit = None,
    date_order: traffic.DateOrder = None,
    columns: traffic.Columns = None,
    routing: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="round-robin, least-load, prefix or two-choices.",
            show_default="the plan's",
        ),
    ] = None,
    profile: options.Profile = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Play traffic through a serving plan, and report its latencies."""
    from meshfit.cost.serving_profile import load_serving_profile
    from meshfit.report.simulation import show_simulation, simulation_json
    from meshfit.report.text import make_console
    from meshfit.serving.plan_file import load_serving_plan
    from meshfit.serving.simulator import run
    from meshfit.serving.simulator.routing import routing_name
    from meshfit.serving.traffic.source import load_traffic

    deployment = load_serving_plan(plan)
    if routing is not None:
        deployment = deployment.replace(routing=routing_name(routing))
    if profile is not None:
        deployment = deployment.replace(profile=load_serving_profile(profile))
    arrivals = load_traffic(
        trace,
        rate=rate,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        burstiness=burstiness,
        requests=requests,
        seed=seed,
        time_unit=time_unit,
        date_order=date_order,
        columns=columns,
    )
    outcome = run.simulate(deployment, arrivals)
    if as_json:
        options.print_json(simulation_json(deployment, arrivals, outcome))
    else:
        show_simulation(make_console(), deployment, arrivals, outcome)
