"""Turns what the user typed for a cluster into clusters."""

from collections.abc import Callable
from pathlib import Path

from meshfit.errors import MeshfitError
from meshfit.files import exists
from meshfit.hardware.cluster import MAX_DEVICES, Cluster
from meshfit.hardware.cluster_file import describe_file
from meshfit.hardware.description import Description, split_count
from meshfit.hardware.local import ANY_RANKS, Prober, local_clusters
from meshfit.hardware.shorthand import describe_shorthand, parse_shorthand

LOCAL = "local"


def is_local(name: str) -> bool:
    return name.strip().lower() == LOCAL


def check_network(network_gbps: float | None) -> None:
    if network_gbps is not None and not 0 < network_gbps < float("inf"):
        raise MeshfitError(f"--network-gbps must be above 0, not {network_gbps:g}.")


def load_clusters(
    name: str,
    find_prober: Callable[[], Prober | None],
    nproc: int | None = None,
    network_gbps: float | None = None,
    allowed: range = ANY_RANKS,
) -> list[Cluster]:
    """One cluster, or for a local CPU one for each number of ranks worth trying."""
    check_network(network_gbps)
    if is_local(name):
        return local_clusters(find_prober(), nproc, allowed)
    cluster = describe(name).with_network(network_gbps).build()
    if nproc not in (None, cluster.size):
        raise MeshfitError(
            f"--nproc {nproc} contradicts --cluster {name}, which has {cluster.size} devices. "
            "Drop one of the two."
        )
    return [cluster]


def describe(name: str) -> Description:
    """Of a file or a shorthand."""
    return describe_file(Path(name)) if is_file(name) else describe_shorthand(name)


def resized(
    name: str, cluster: Cluster, network_gbps: float | None, factor: float
) -> Cluster | None:
    """`factor` times the devices of `cluster`, which `name` gave. None where that is not whole."""
    if cluster.on_cpu or cluster.size * factor > MAX_DEVICES:
        return None
    if is_local(name) or is_file(name):
        counts = [group.count * factor for group in cluster.groups]
        groups = (
            g.replace(count=max(1, int(n)), hosts=())
            for g, n in zip(cluster.groups, counts, strict=True)
        )
        whole = all(count % 1 == 0 for count in counts)
        return cluster.replace(groups=tuple(groups), links=()) if whole else None
    terms = [(count * factor, kind) for count, kind in map(split_count, name.split("+"))]
    if any(count % 1 for count, _ in terms):
        return None
    return parse_shorthand("+".join(f"{int(count)}x{kind}" for count, kind in terms), network_gbps)


def is_file(name: str) -> bool:
    path = Path(name)
    return (exists(path) and path.is_file()) or path.suffix.lower() == ".toml" or "/" in name
