"""What a node's table and a collective's times say of a node's links."""

from collections.abc import Sequence

from meshfit.hardware.cluster import Link, NodeGroup
from meshfit.hardware.curves import fit_link
from meshfit.hardware.description import ETHERNET_GBPS, NodeSpec
from meshfit.hardware.device import Device
from meshfit.hardware.pasted.nccl import Run
from meshfit.hardware.pasted.topo import Matrix
from meshfit.units import plural

_NVLINK_GB_PER_S = {"blackwell": 50.0}  # One link, one way.
_USUAL_NVLINK_GB_PER_S = 25.0
_MOST_NVLINKS = 18
_USUAL_CARD_GBPS = 100.0
# A gather's rate is the link's. Switches may speed up an all-reduce, and an all-to-all is slower.
_TRUST = {"gather": 2, "reduce-scatter": 2, "all-reduce": 1, "all-to-all": 0}


def wired(
    spec: NodeSpec, group: NodeGroup, device: Device, matrix: Matrix, notes: list[str]
) -> NodeSpec:
    """`group` is what `spec` gives as it stands."""
    islands, size = matrix.islands, len(matrix.islands[0])
    regular = islands == [list(range(at, at + size)) for at in range(0, matrix.size, size)]
    if not regular:
        sets = " and ".join(",".join(map(str, each)) for each in islands if len(each) > 1)
        notes.append(
            f"The NVLinks in {matrix.source} go unused, since they join GPUs {sets} and not equal "
            "runs of neighbours. CUDA_VISIBLE_DEVICES can reorder them."
        )
    if regular and size > 1:
        link = _nvlink(device, matrix.nvlinks, size)
        in_rack = size == matrix.size and device.link_domain > device.per_node and not link.mesh
        if not in_rack:
            spec = spec.replace(bridged=False, fast_link=link, fast_domain=size)
    elif matrix.size > 1:
        spec = spec.replace(bridged=False, fast_link=None, fast_domain=1)
    if matrix.crosses_sockets and len(islands) > 1 and not spec.node_link:
        across = group.node_link.replace(kind=f"{group.node_link.kind} across sockets")
        spec = spec.replace(node_link=across)
        notes.append("PCIe keeps its rate across the CPU sockets, which --nccl would show.")
    if spec.instance or spec.network_gbps:
        return spec
    cards = min(matrix.cards, matrix.size)
    gbps = cards * (device.card_gbps or _USUAL_CARD_GBPS) or ETHERNET_GBPS
    return spec.replace(network_gbps=gbps, network_cards=max(cards, 1))


def _nvlink(device: Device, nvlinks: list[list[int]], size: int) -> Link:
    if size == 2 and device.bridge_gb_per_s:
        return Link(kind="nvlink bridge", gb_per_s=device.bridge_gb_per_s)
    one_gb_per_s = _NVLINK_GB_PER_S.get(device.generation or "", _USUAL_NVLINK_GB_PER_S)
    own = (device.link_gb_per_s or 0) / one_gb_per_s or _MOST_NVLINKS
    total = min(map(sum, nvlinks))
    # Behind a switch, a GPU shows all its links towards every peer.
    if total > own:
        return Link(kind="nvlink", gb_per_s=min(map(max, nvlinks)) * one_gb_per_s)
    return Link(kind="nvlink", gb_per_s=total * one_gb_per_s, mesh=size > 2)


def timed(
    spec: NodeSpec, group: NodeGroup, device: Device, runs: Sequence[Run], notes: list[str]
) -> NodeSpec:
    """Each run measures the slowest level that it crosses. Of several, the widest counts."""
    best_last = sorted(runs, key=lambda run: (run.curve.ranks, _TRUST[run.curve.collective]))
    best = {_level(run, group, device): run for run in best_last}
    if (run := best.get("fast")) and group.fast_link:
        link = fit_link([run.curve], group.fast_link.kind).replace(mesh=group.fast_link.mesh)
        if link.mesh:  # Fewer devices than the mesh has use only some of its links.
            peers = (group.fast_domain - 1) / (run.curve.ranks - 1)
            link = link.replace(gb_per_s=link.gb_per_s * max(peers, 1))
        if link.gb_per_s > group.fast_link.gb_per_s and not group.fast_link.measured:
            notes.append(
                f"Gathers run as fast as {run.source}, which beats the link's data sheet, as a "
                "switch that adds does. all_gather_perf would give their own rate."
            )
        spec = spec.replace(fast_link=link, fast_domain=group.fast_domain)
    if run := best.get("node"):
        spec = spec.replace(node_link=fit_link([run.curve], group.node_link.kind))
    if run := best.get("network"):
        per_node = run.per_node or len(group.devices)
        cards = group.network.cards
        if per_node < min(cards, len(group.devices)):
            notes.append(
                f"The {plural(cards, 'card')} of a node are each as fast as the {per_node} that "
                f"{run.source} used."
            )
        gb_per_s = _node_gb_per_s(run, per_node) * max(1, min(cards, len(group.devices)) / per_node)
        spec = spec.replace(network_gbps=gb_per_s * 8, network_cards=cards, network_measured=True)
    return spec


def _level(run: Run, group: NodeGroup, device: Device) -> str:
    ranks = run.curve.ranks
    if ranks <= (run.per_node or len(group.devices)):
        return "fast" if min(ranks, len(group.devices)) <= group.fast_domain else "node"
    # Nodes of a rack may be joined by its NVLink or by the network, which is far slower.
    in_rack = group.fast_domain > len(group.devices) and ranks <= device.link_domain
    bus_gb_per_s = run.curve.bus_gb_per_s(run.curve.largest)
    return "fast" if in_rack and bus_gb_per_s > (device.link_gb_per_s or 0) / 2 else "network"


def _node_gb_per_s(run: Run, per_node: int) -> float:
    """What left each node in a second."""
    ranks, bus_gb_per_s = run.curve.ranks, fit_link([run.curve], "network").gb_per_s
    if run.curve.collective == "all-to-all":
        return bus_gb_per_s * per_node * (ranks - per_node) / (ranks - 1)
    if run.curve.collective == "all-reduce" and ranks == 2 * per_node:
        # Two nodes add up inside first and send the sum once, which busbw counts nearly twice.
        return bus_gb_per_s * ranks / (2 * (ranks - 1))
    return bus_gb_per_s
