"""Tells a slow device from a slow link from slow data loading, and names it (C4)."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from meshfit.diagnosis.span import LEAST_STEPS, Array, Span, throughout
from meshfit.diagnosis.timings import BLOCKED, LinkRate
from meshfit.units import some

# Against the ranks of its own stage. Against others, the cost model's errors add to the noise.
_SLOW, _SLOW_ALONE = 1.25, 1.6
# The shares of a step that each cause must cost.
_DEVICE_SHARE, _LOADING_SHARE, _LINK_SHARE = 0.05, 0.15, 0.15
_LEAST_LOADING_S = 0.02
# Against what was measured between two nodes, and against anything less certain.
_SLOW_LINK, _SLOW_UNCERTAIN_LINK = 1.8, 3.0

Part = Literal["inside", "pair", "node", "sites"]


class Finding(NamedTuple):
    cause: Literal["slow-device", "slow-link", "slow-data", "hang"]
    ranks: tuple[int, ...]
    text: str
    slowdown: float | None = None
    # Of a link: what kind it is, and the tests that show it.
    part: Part | None = None
    links: tuple[LinkRate, ...] = ()


def find_causes(span: Span) -> list[Finding]:
    if len(span.steps) < LEAST_STEPS:
        return []
    found = [*_slow_devices(span), *_slow_loading(span)]
    if unexplained_s(span):
        # A slow CPU also copies its sockets' bytes slowly.
        slow = {r for f in found for r in f.ranks if f.cause == "slow-device"}
        found += _slow_links(span, slow if span.plan.cluster.on_cpu else set())
    return found


def known_slow_devices(span: Span, found: Sequence[Finding]) -> Iterator[Finding]:
    """Those that were timed far below others of their model, and are not among the `found`."""
    cluster = span.plan.cluster
    best: dict[tuple[str | None, int | None], float] = {}
    for device in cluster.device_types:
        model = device.reported_name, device.cores
        best[model] = max(best.get(model, 0.0), device.timing.speed if device.timing else 0.0)
    named = {rank for each in found if each.cause == "slow-device" for rank in each.ranks}
    for rank, (device, *_) in enumerate(cluster.slots):
        if not device.timing or rank in named:
            continue
        slowdown = best[device.reported_name, device.cores] / device.timing.speed
        if slowdown > _SLOW_ALONE:
            text = (
                f"Slow device: rank {rank} on {span.timings.hosts[rank]} was timed {slowdown:.1f} "
                "times slower than others of its model. The plan allows for that."
            )
            yield Finding("slow-device", (rank,), text, slowdown)


def paces(span: Span) -> Array:
    """[steps, ranks]: each rank's time for its work, against its peers' for theirs."""
    expected_s, rows = span.predicted_compute_s, span.measured["expert_rows"]
    ratios = np.divide(
        span.measured["compute"], expected_s, np.ones_like(expected_s), where=expected_s > 0
    )
    paces = np.ones_like(ratios)
    busy = [rank for rank in span.working if np.median(expected_s[:, rank]) > 0]
    for stage in span.plan.stages:
        own = sorted(set(stage.ranks).intersection(busy))
        if not own:
            continue
        paces[:, own] = ratios[:, own] / np.maximum(_usual(ratios[:, own]), 1e-9)
        # A whole stage may be slow, but it takes more to show that.
        beyond = _usual(ratios[:, own]) / np.maximum(_usual(ratios[:, busy]), 1e-9)
        if throughout(beyond) >= _SLOW_ALONE:
            paces[:, own] *= beyond
        # A crowded expert's rank has more to do than was predicted, by at most so much.
        paces[:, own] /= np.maximum(1, rows[:, own] / np.maximum(1, _usual(rows[:, own])))
    return paces


def unexplained_s(span: Span) -> float:
    """What even the last rank to arrive loses in transfers a step, if well beyond the plan's."""
    expected_s = sum(span.predicted(name) for name in BLOCKED)
    lost_s = float(throughout(span.blocked_s[:, span.working].min(axis=1) - expected_s))
    return lost_s if lost_s >= _LINK_SHARE * np.median(span.step_s) else 0.0


def _usual(values: Array) -> Array:
    """A little below the median of the ranks, so that half of them may be slow."""
    usual: Array = np.quantile(values, 0.4, axis=1, method="lower", keepdims=True)
    return usual


def _slow_devices(span: Span) -> Iterator[Finding]:
    each = paces(span)
    lost = span.measured["compute"] * (1 - 1 / np.maximum(each, 1)) / span.step_s[:, None]
    slow = (throughout(each) >= _SLOW) & (throughout(lost) >= _DEVICE_SHARE)
    for rank in map(int, np.flatnonzero(slow)):
        slowdown, device = float(np.median(each[:, rank])), span.plan.cluster.slots[rank].device
        text = (
            f"Slow device: rank {rank} on {span.timings.hosts[rank]} ({device.id}) takes "
            f"{slowdown:.1f} times as long for its work as the others do for theirs."
        )
        yield Finding("slow-device", (rank,), text, slowdown)


def _slow_loading(span: Span) -> Iterator[Finding]:
    loading_s = span.measured["loading"]
    shares = throughout(loading_s / span.step_s[:, None])
    slow = (shares >= _LOADING_SHARE) & (throughout(loading_s) >= _LEAST_LOADING_S)
    if ranks := tuple(map(int, np.flatnonzero(slow))):
        hosts = list(dict.fromkeys(span.timings.hosts[rank] for rank in ranks))
        text = (
            f"Slow data loading: reading the samples takes rank {some(ranks)} on {some(hosts)} "
            f"{np.median(loading_s[:, list(ranks)]):.2g} s a step. Put MESHFIT_CACHE on a local "
            "disk there."
        )
        yield Finding("slow-data", ranks, text)


def is_slow(link: LinkRate, certain: bool) -> bool:
    return _slowdown(link) >= (_SLOW_LINK if certain else _SLOW_UNCERTAIN_LINK)


def _slowdown(link: LinkRate) -> float:
    return link.expected_gb_per_s / link.gb_per_s


def _slow_links(span: Span, excused: set[int]) -> Iterator[Finding]:
    slots, hosts = span.plan.cluster.slots, span.timings.hosts

    def nodes(link: LinkRate) -> set[int]:
        return {slots[end[0]].node for end in link.ends}

    def crosses(link: LinkRate) -> bool:
        return len({slots[end[0]].group.site for end in link.ends}) > 1

    def name(end: Sequence[int]) -> str:
        return f"node {slots[end[0]].node} ({hosts[end[0]]})"

    tested = [link for link in span.timings.links if excused.isdisjoint(sum(link.ends, ()))]
    slow = [
        link
        for link in tested
        if is_slow(link, len(nodes(link)) > 1 and slots[link.ends[0][0]].group.network.measured)
    ]
    for node in sorted({min(nodes(link)) for link in slow if len(nodes(link)) == 1}):
        own = [link for link in slow if nodes(link) == {node}]
        ranks = sorted({rank for link in own for rank in sum(link.ends, ())})
        yield _link("inside", own, ranks, f"between ranks {some(ranks)} of {name(ranks)}")
    slow = [link for link in slow if len(nodes(link)) > 1]
    crossing = list(filter(crosses, tested))
    if len(crossing) > 1 and all(link in slow for link in crossing):
        yield _link("sites", crossing, (), "between the sites")
        slow = [link for link in slow if link not in crossing]
    # Where all of a node's links are slow and others are not, its own card is the cause.
    for end, count in Counter(end for link in slow for end in link.ends).most_common():
        own = [link for link in tested if end in link.ends and len(nodes(link)) > 1]
        if count > 1 and all(link in slow for link in own):
            yield _link("node", own, end, f"of {name(end)}")
            slow = [link for link in slow if link not in own]
    for link in slow:
        a, b = link.ends
        yield _link("pair", [link], a + b, f"between {name(a)} and {name(b)}")


def _link(part: Part, links: Sequence[LinkRate], ranks: Sequence[int], where: str) -> Finding:
    slowdown = statistics.median(map(_slowdown, links))
    gbps = 8 * statistics.median(link.gb_per_s for link in links)
    text = f"Slow link: the one {where} carries {gbps:.3g} Gbit/s, not {gbps * slowdown:.3g}."
    return Finding("slow-link", tuple(ranks), text, slowdown, part, tuple(links))
