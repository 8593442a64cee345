"""The cluster that a survey describes, with its nodes in the order of the ranks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from meshfit.hardware.cluster import Cluster, Disk
from meshfit.hardware.description import NodeSpec, build_cluster, merged
from meshfit.hardware.grades import levelled, pooled, with_timings
from meshfit.hardware.levels import Levels, alike, exceptions, levels_of
from meshfit.hardware.local import node_spec
from meshfit.hardware.survey import Seat, Survey, by_node, pools

# Nodes that differ by less count as alike. Disks vary much, and matter little.
_MEMORY_SPREAD, _DISK_SPREAD = 1.05, 3.0

T = TypeVar("T")


class Probed(NamedTuple):
    cluster: Cluster
    seats: Sequence[Seat]
    survey: Survey


def surveyed_cluster(name: str, seats: Sequence[Seat], survey: Survey) -> Cluster:
    devices = with_timings([seat.device for seat in seats], pooled(survey.timings, pools(seats)))
    nodes = by_node(seats)
    firsts = [seats[ranks[0]] for ranks in nodes]
    links = _where_known(alike, [inside.link for inside in survey.insides])
    memory_gib = levelled([seat.machine.memory_gib for seat in firsts], _MEMORY_SPREAD)
    disk_gib = levelled([seat.machine.disk_gib for seat in firsts], _DISK_SPREAD)
    disks = [(each.disk_write_gb_per_s, each.disk_read_gb_per_s) for each in survey.insides]
    writes, reads = (
        _where_known(lambda known: levelled(known, _DISK_SPREAD), list(rates))
        for rates in zip(*disks, strict=True)
    )
    specs = [
        node_spec(seat.machine, [devices[rank] for rank in nodes[node]], links[node]).replace(
            hosts=(seat.host,),
            host_memory_gib=memory_gib[node],
            disk=Disk(gib=disk_gib[node], gb_per_s=writes[node], read_gb_per_s=reads[node]),
        )
        for node, seat in enumerate(firsts)
    ]
    own = {device.id: device for device in devices}
    if len(nodes) == 1:
        return build_cluster(name, specs, own)
    levels = levels_of(survey.wiring)
    specs = [_networked(spec, firsts[node], node, levels) for node, spec in enumerate(specs)]
    between, pairs = levels.between_sites, exceptions(survey.wiring)
    return build_cluster(name, merged(specs), own, between_sites=between, links=pairs)


def _networked(spec: NodeSpec, seat: Seat, node: int, levels: Levels) -> NodeSpec:
    return spec.replace(
        network_kind=seat.machine.cards.kind,
        network_cards=seat.machine.cards.count,
        network_gbps=levels.networks[node].gb_per_s * 8,
        network_latency_s=levels.networks[node].latency_s,
        network_measured=True,
        site=f"site-{levels.sites[node] + 1}" if levels.between_sites else spec.site,
    )


def _where_known(change: Callable[[list[T]], list[T]], values: list[T | None]) -> list[T | None]:
    changed = iter(change([value for value in values if value is not None]))
    return [None if value is None else next(changed) for value in values]
