"""The time of collectives, on the links that a group of devices really crosses."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from meshfit.cost.profile import Profile
from meshfit.hardware.cluster import Cluster, Link, Slot
from meshfit.units import GB


@dataclass(frozen=True)
class Ring:
    """A ring through `size` devices. It moves at the pace of its slowest link, of kind `link`."""

    size: int = 1
    bytes_per_s: float = math.inf
    latency_s: float = 0.0  # Of one trip around.
    link: str = ""

    def gather_s(self, whole_bytes: float) -> float:
        """An all-gather or a reduce-scatter, where `whole_bytes` is all the shards together."""
        return self.latency_s + whole_bytes * (self.size - 1) / self.size / self.bytes_per_s

    def all_reduce_s(self, whole_bytes: float) -> float:
        return 2 * self.gather_s(whole_bytes)

    def send_s(self, sent_bytes: float) -> float:
        return self.latency_s + sent_bytes / self.bytes_per_s


@dataclass(frozen=True, order=True)
class _Hop:
    bytes_per_s: float
    latency_s: float
    kind: str


@lru_cache(maxsize=1024)
def slowest_ring(cluster: Cluster, profile: Profile, groups: tuple[tuple[int, ...], ...]) -> Ring:
    """Groups that work side by side wait for the slowest of them."""
    rings = (ring(cluster, profile, group) for group in groups)
    return min(rings, key=lambda found: (found.bytes_per_s, -found.latency_s))


def ring(cluster: Cluster, profile: Profile, devices: Sequence[int]) -> Ring:
    """Visits each fast domain, node and site once.

    Other groups use the network at the same time, so a group gets a node's cards in proportion
    to its members there.
    """
    slots = [cluster.slots[index] for index in devices]
    if len(slots) == 1:
        return Ring()
    in_domain = Counter(slot.domain for slot in slots)
    in_node = Counter(slot.node for slot in slots)
    hops: list[_Hop] = []
    for before, slot in zip([slots[-1], *slots], slots, strict=False):
        group = slot.group
        if slot.domain == before.domain and group.fast_link:
            peers = (in_domain[slot.domain] - 1) / (group.fast_domain - 1)
            efficiency, latency_s = profile.fast_link_efficiency, profile.fast_link_latency_s
            share = peers if group.fast_link.mesh else 1.0
            hops.append(_hop(group.fast_link, efficiency, latency_s, share))
        elif slot.node == before.node:
            efficiency, latency_s = profile.node_link_efficiency, profile.node_link_latency_s
            hops.append(_hop(group.node_link, efficiency, latency_s))
        else:
            # A fast domain that spans nodes leaves through the cards of all of them.
            share = min(
                max(in_node[end.node], in_domain[end.domain]) / len(end.group.devices)
                for end in (before, slot)
            )
            hops.append(_network_hop(cluster, profile, (before, slot), share))
    slowest = min(hops)
    latency_s = sum(hop.latency_s for hop in hops) * (len(slots) - 1) / len(slots)
    return Ring(len(slots), slowest.bytes_per_s, latency_s, slowest.kind)


def _hop(link: Link, efficiency: float, usual_latency_s: float, share: float = 1.0) -> _Hop:
    rate = link.gb_per_s * GB * share * (1.0 if link.measured else efficiency)
    return _Hop(rate, usual_latency_s if link.latency_s is None else link.latency_s, link.kind)


def _network_hop(cluster: Cluster, profile: Profile, ends: tuple[Slot, Slot], share: float) -> _Hop:
    first, second = (end.group for end in ends)
    tcp = (profile.tcp_efficiency, profile.tcp_latency_s)
    for link in cluster.links:
        if set(link.nodes) == {ends[0].node, ends[1].node}:
            return _hop(link, *tcp, share)
    # Two kinds of card can reach each other only over TCP.
    kind = first.network.kind if first.network.kind == second.network.kind else "ethernet"
    slower = min(first.network, second.network, key=lambda network: network.gbps)
    cards = Link(kind=kind, gb_per_s=slower.gbps / 8, measured=slower.measured)
    if first.site != second.site and cluster.between_sites:
        between = _hop(cluster.between_sites, *tcp, share)
        rate = min(between.bytes_per_s, _hop(cards, *tcp, share).bytes_per_s)
        return _Hop(rate, between.latency_s, "the link between sites")
    rdma = (profile.rdma_efficiency, profile.rdma_latency_s)
    return _hop(cards, *(tcp if kind == "ethernet" else rdma), share)
