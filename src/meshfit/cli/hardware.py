from pathlib import Path
from typing import Annotated

import typer

from meshfit.cli.options import CLUSTER_HELP, Debug, Json, NetworkGbps, Nproc, print_json


def hardware(
    cluster: Annotated[str, typer.Argument(metavar="[CLUSTER]", help=CLUSTER_HELP)] = "local",
    catalogue: Annotated[
        bool, typer.Option("--catalogue", help="List the known devices and cloud instances.")
    ] = False,
    nproc: Nproc = None,
    network_gbps: NetworkGbps = None,
    refresh: Annotated[bool, typer.Option("--refresh", help="Time this machine again.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the cluster as a TOML file.")
    ] = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Show a cluster as the planner sees it. This machine is timed once, for a few seconds."""
    from meshfit.hardware.cluster_file import write_cluster
    from meshfit.hardware.local import forget_timings
    from meshfit.hardware.source import load_clusters
    from meshfit.report import hardware as report
    from meshfit.report.text import make_console
    from meshfit.runtime import find_prober

    if catalogue:
        return (
            print_json(report.catalogue_json())
            if as_json
            else report.show_catalogue(make_console())
        )
    if refresh:
        forget_timings()
    *others, widest = clusters = load_clusters(cluster, find_prober, nproc, network_gbps)
    if output:
        write_cluster(widest, output)
    if as_json:
        alternatives = [report.cluster_json(other) for other in others]
        return print_json(report.cluster_json(widest) | {"alternatives": alternatives})
    return report.show_clusters(make_console(), clusters)
