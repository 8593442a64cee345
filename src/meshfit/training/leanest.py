"""The layouts that need the least memory, for when little or nothing fits."""

import math
from collections.abc import Iterator

from meshfit.training.layout import Layout
from meshfit.training.memory import Footprint
from meshfit.training.placement import Candidate, placements
from meshfit.training.space import Space


def least_excess_gib(space: Space, layout: Layout) -> float:
    """A bound on how far over its device the layout's fullest rank is."""
    setting = space.setting
    roomiest = max(setting.cluster.device_types, key=lambda device: device.memory_gib)
    footprint = setting.kept(Footprint, layout._replace(schedule="1f1b", chunks=1), roomiest.id)
    return footprint.least_gib - footprint.usable_gib


def could_fit(space: Space, layout: Layout, sharded: bool) -> bool:
    """Until it is `sharded`, the layout stands for the leanest of its ways to shard."""
    if not sharded:
        layout = layout._replace(zero=3 if space.pins.zero is None else space.pins.zero)
    return least_excess_gib(space, layout) <= 0


def leanest(
    space: Space, enough_gib: float = -math.inf, worst_gib: float = math.inf
) -> Candidate | None:
    """The candidate with the least excess below `worst_gib`, or the first within `enough_gib`."""
    best = None
    bounds = sorted(
        (least_excess_gib(space, layout), layout[:2], n, layout)
        for n, layout in enumerate(_lean_layouts(space))
    )
    for bound_gib, *_, layout in bounds:
        if bound_gib >= worst_gib or worst_gib <= enough_gib:
            break
        for _, candidates in placements(space, layout):
            for candidate in candidates:
                if candidate.tightest.excess_gib < worst_gib:
                    best, worst_gib = candidate, candidate.tightest.excess_gib
    return best


def fits(space: Space) -> bool:
    return leanest(space, enough_gib=0.0, worst_gib=1e-9) is not None


def _lean_layouts(space: Space) -> Iterator[Layout]:
    """The smallest micro-batch, the shortest schedule, and the most sharding, for all widths."""
    for widths in space.widths:
        # Experts are spread the thinnest where ep is largest, and their own tensor width least.
        spreads = sorted(
            space.with_experts(widths), key=lambda at: (at.expert_copies, at.split.expert_tp)
        )
        for layout in spreads[:1]:
            for sized in space.with_micro_batch(layout):
                scheduled = sorted(
                    space.with_schedule(sized), key=lambda at: (at.schedule != "1f1b", at.chunks)
                )
                if scheduled:
                    shardings = sorted(
                        space.with_sharding(scheduled[0]), key=lambda at: (-at.shards, -at.zero)
                    )
                    yield from shardings[:3]
                    break
