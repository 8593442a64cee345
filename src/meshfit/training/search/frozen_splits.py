"""Divides the layers among a pipeline's stages when the first layers are frozen.

A frozen layer takes about a third of a trained one's time and an eighth of its memory, so what a
stage costs depends on where it starts, and not only on how many layers it has.
"""

import bisect
import functools
from collections.abc import Callable

from meshfit.training.layout import Layout
from meshfit.training.price.footprint import Footprint
from meshfit.training.price.stage_time import replica_of
from meshfit.training.search.dealer import Counts
from meshfit.training.search.lines import places
from meshfit.training.search.space import Space
from meshfit.units import even_runs

# What the stage of that index costs with the layers from `start` to `stop`. It rises with `stop`.
_Cost = Callable[[int, int, int], float]
_HALVINGS = 12


def has_frozen_stages(space: Space, layout: Layout) -> bool:
    """Whether bounds that take every layer for the mean one would be wrong for this layout."""
    return layout.pp > 1 and space.setting.job.freeze_layers > 0


def frozen_splits(space: Space, layout: Layout) -> list[Counts]:
    """Returns the split that evens out the stages' time, and the one that evens out their memory.

    With several chunks every stage has frozen layers and trained ones, so equal counts do both.
    """
    setting, layers = space.setting, space.setting.model.layers
    if pinned := space.pins.layers_per_stage:
        return [pinned]
    if layout.chunks > 1:
        return [tuple(map(len, even_runs(layers, layout.pp)))]
    ranks = setting.kept(places, layout.pp, layout.stage_size).ranks
    load = setting.job.typical_load.times(layout.micro_batch)

    def turn_s(index: int, start: int, stop: int) -> float:
        (content,) = setting.contents(((start, stop),))
        return sum(replica_of(setting, layout, ranks[index]).turns(content, load, layout.selective))

    def used_share(index: int, start: int, stop: int) -> float:
        redone = space.pinned_redone(stop - start)
        footprints = (
            setting.kept(Footprint, layout, device.id)
            for device in setting.topology.devices(ranks[index])
        )
        redone = stop - start if redone is None else redone
        memories = (each.at(index, ((start, stop),), redone) for each in footprints)
        return max(memory.needed_gib / memory.device.memory_gib for memory in memories)

    costs = turn_s, used_share
    return list(dict.fromkeys(_balanced(functools.cache(c), layout.pp, layers) for c in costs))


def _balanced(cost: _Cost, stages: int, layers: int) -> Counts:
    """Searches for the lowest limit under which the stages, filled in order, take every layer."""

    def filled(limit: float) -> tuple[Counts, float]:
        counts, start, most = [], 0, 0.0
        for index in range(stages):
            stops = range(start + 1, layers - (stages - 1 - index) + 1)
            within = bisect.bisect_right(stops, limit, key=functools.partial(cost, index, start))
            stop = layers if index == stages - 1 else stops[max(0, within - 1)]
            counts.append(stop - start)
            start, most = stop, max(most, cost(index, start, stop))
        return tuple(counts), most

    low, (best, high) = 0.0, filled(0.0)
    for _ in range(_HALVINGS):
        counts, most = filled(limit := (low + high) / 2)
        if most < high:
            best, high = counts, most
        if most > limit:
            low = limit
    return best
