"""Turns what the user typed for a cluster into clusters."""

from collections.abc import Callable
from pathlib import Path

from meshfit.errors import MeshfitError
from meshfit.hardware.cluster import Cluster
from meshfit.hardware.cluster_file import read_cluster
from meshfit.hardware.local import Prober, local_clusters
from meshfit.hardware.shorthand import parse_shorthand

LOCAL = "local"


def is_local(name: str) -> bool:
    return name.strip().lower() == LOCAL


def load_clusters(
    name: str,
    find_prober: Callable[[], Prober | None],
    nproc: int | None = None,
    network_gbps: float | None = None,
) -> list[Cluster]:
    """One cluster, or for a local CPU one for each number of ranks worth trying."""
    if network_gbps is not None and not 0 < network_gbps < float("inf"):
        raise MeshfitError(f"--network-gbps must be above 0, not {network_gbps:g}.")
    if is_local(name):
        return local_clusters(find_prober(), nproc)
    path = Path(name).expanduser()
    if path.is_file() or path.suffix.lower() == ".toml" or "/" in name:
        cluster = read_cluster(path, network_gbps)
    else:
        cluster = parse_shorthand(name, network_gbps)
    if nproc not in (None, cluster.size):
        raise MeshfitError(
            f"--nproc {nproc} contradicts --cluster {name}, which has {cluster.size} devices. "
            "Drop one of the two."
        )
    return [cluster]
