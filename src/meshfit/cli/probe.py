import os
from pathlib import Path
from typing import Annotated

import typer

from meshfit.cli.options import Debug, Force, Json, Nproc, print_json


def probe(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the cluster as a TOML file.")
    ] = None,
    force: Force = False,
    nproc: Nproc = None,
    disk: Annotated[
        Path, typer.Option(metavar="DIR", help="Time the disk that holds this folder.")
    ] = Path(),
    timeout: Annotated[
        int, typer.Option(min=1, max=86_400, metavar="S", help="Seconds to wait for the nodes.")
    ] = 120,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Measure this machine, or under torchrun all the nodes and the network between them."""
    from meshfit import runtime
    from meshfit.hardware.cluster_file import write_cluster
    from meshfit.outputs import check_outputs
    from meshfit.report.probe import probe_json, show_probe
    from meshfit.report.run import RunDisplay
    from meshfit.report.text import make_console, say

    if os.environ.get("RANK", "0") == "0":  # Under torchrun, no other rank writes.
        check_outputs({}, {"-o": output}, force)
    console = make_console(stderr=as_json)
    with RunDisplay(console) as display:
        found = runtime.probe_hardware(nproc, disk, timeout, display)
    if found is None:
        return
    if not as_json:  # First, so that a path that cannot be written loses nothing.
        show_probe(console, found)
    if output:
        write_cluster(found.cluster, output)
        say(console, f"Wrote {output}.")
    if as_json:
        print_json(probe_json(found))
