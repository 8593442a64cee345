"""A layout's stages as straight lines in their number of layers.

It takes microseconds where the full cost model takes milliseconds, and errs on the low side, so
the search uses it both to deal the layers out and to rule layouts out.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

from meshfit.training.assignment import even_counts
from meshfit.training.layout import Layout
from meshfit.training.price.memory import Footprint, Room
from meshfit.training.price.pipeline import Pace, earliest_ends
from meshfit.training.price.replica_time import Turns
from meshfit.training.price.setting import Content, Setting
from meshfit.training.price.stage_time import replica_of, sends_of, state_of, wires_s
from meshfit.training.price.state_time import Ends, State
from meshfit.training.price.step_time import once_s, straggling, updated_s
from meshfit.training.schedule import turns_in_flight
from meshfit.training.search.space import Space
from meshfit.units import ceil_div

Counts = tuple[int, ...]  # Each stage's layers.
_NUDGE = 1e-6
# Room is counted generously, so a stage within this factor of it may be full.
_CROWDED = 1.15


class _Line(NamedTuple):
    """One micro-batch on one kind of stage."""

    layer: Turns
    redo_s: float
    embedding: Turns
    head: Turns
    room: Room
    state: State
    spread: float  # Between the costliest kind of layer and the cheapest, over the mean.


class Places(NamedTuple):
    ranks: list[range]  # Each stage's.
    alike: list[Sequence[int]]  # For each stage, the first run of devices that is like it.
    kinds: Counter[Sequence[int]]


def places(setting: Setting, stages: int, size: int) -> Places:
    """Stages take consecutive devices, so a tensor group is as close together as can be."""
    ranks = [range(index * size, (index + 1) * size) for index in range(stages)]
    alike = list(map(setting.topology.first_like, ranks))
    return Places(ranks, alike, Counter(alike))


def waiting(stages: int, share: float) -> float:
    """The least by which a pipeline stretches its stages' mean work, with any split of it.

    Each stage first waits for `share` of the work of those before it.
    """
    return stages * share / (1 - (1 - share) ** stages) if share and stages > 1 else 1.0


@lru_cache(maxsize=4096)
def _held(layout: Layout, count: int) -> Sequence[float]:
    """The micro-batches whose activations each stage holds, on average over its chunks."""
    return [turns_in_flight(layout, index, count) / layout.chunks for index in range(layout.pp)]


def _scaled(turns: Turns, factor: float) -> Turns:
    return Turns(turns.forward * factor, turns.backward * factor, turns.weights * factor)


class Sketch:
    """Of a layout that lacks only its schedule, which the methods take with it."""

    def __init__(self, space: Space, layout: Layout) -> None:
        self._space, self._setting, self._layout = space, space.setting, layout
        job, self._layers = space.setting.job, space.setting.model.layers
        counts = even_counts(job, layout.dp, layout.micro_batch)
        self._count, self._alike = sum(n for _, n in counts), len(counts) == 1
        self._loads = [(job.typical_load.times(rows), n) for rows, n in counts]
        (content,) = self._setting.contents(((0, self._layers),))
        self._content, self._blocks = content, content[1:-1]
        self._ranks, alike, kinds = self._setting.kept(places, layout.pp, layout.stage_size)
        lines = {ranks: self._line(ranks, content) for ranks in kinds}
        self._kinds, self._lines = list(lines.values()), [lines[ranks] for ranks in alike]
        self._each_s = [sum(line.layer) for line in self._lines]
        self._outer_s = [0.0] * layout.pp
        self._outer_s[0] += sum(self._lines[0].embedding)
        self._outer_s[-1] += sum(self._lines[-1].head)
        # Where layers differ, a stage may hold cheaper ones than the mean.
        doubt = max(line.spread for line in lines.values()) * (layout.pp - 1) / self._layers
        self._scale = straggling(self._setting) / (1 + doubt * len(lines))

    def _line(self, ranks: Sequence[int], content: Content) -> _Line:
        setting, layout, blocks = self._setting, self._layout, self._blocks
        replica, state = replica_of(setting, layout, ranks), state_of(setting, layout, ranks)

        def mean(units: Content) -> Turns:
            each = (
                _scaled(replica.turns(units, load, layout.selective), n / self._count)
                for load, n in self._loads
            )
            return Turns._make(map(sum, zip(*each, strict=True)))

        compute = mean(blocks)
        waited = state.turns(blocks, compute, edges=False)
        # Where transfers set the pace, more computing costs less than its own time.
        nudged = state.turns(blocks, _scaled(compute, 1 + _NUDGE), edges=False)
        slopes = ((nudged[i] - waited[i]) / (_NUDGE * compute[i]) for i in (0,))
        back = (sum(nudged[1:]) - sum(waited[1:])) / (_NUDGE * sum(compute[1:]))
        slope = min(1.0, back, *slopes) * (1 - 10 * _NUDGE)
        redone_s = sum(mean(tuple((kind, n, n) for kind, n, _ in blocks))) - sum(compute)
        each_s = [sum(mean(((kind, 1, 0),))) for kind, _, _ in blocks] if len(blocks) > 1 else [0.0]
        rooms = (
            setting.kept(Footprint, layout, d.id).room for d in setting.topology.devices(ranks)
        )
        return _Line(
            layer=_scaled(waited, 1 / self._layers),
            redo_s=slope * redone_s / self._layers,
            embedding=_scaled(mean(content[:1]), slope),
            head=_scaled(mean(content[-1:]), slope),
            room=min(rooms),
            state=state,
            spread=(max(each_s) - min(each_s)) * self._layers / sum(compute),
        )

    @cached_property
    def crowded(self) -> bool:
        """Whether some schedule might have to recompute. It errs towards yes."""
        layout, most = self._layout, max(self._by_time) + (self._layout.pp > 1)
        held = 1.0 if layout.pp == 1 else 1.5 * layout.pp
        if self._space.pins.schedule == "gpipe" or held > self._held_at_most:
            held = self._held_at_most
        rooms = (line.room for line in self._kinds)
        return any(
            _CROWDED * (most * (r.state + held * r.kept) + r.embedding + r.head) > r.spare
            for r in rooms
        )

    @cached_property
    def bottleneck_s(self) -> float:
        """A bound under any schedule and any split: the slowest stage's work, and the update."""
        counts, cost = self._by_time, self._least_cost(self._layout)
        if self.crowded and not self._space.pins.layers_per_stage:
            counts = self._balance(self._layout, cost, counts)
        excess, turn_s = max(map(cost, range(len(counts)), counts))
        return math.inf if excess else self._count * turn_s * self._scale

    def scheduled_s(self, layout: Layout) -> float:
        """A bound under that schedule, with any split."""
        stages, share = layout.pp, 1 / (self._count * layout.chunks) if self._alike else 0.0
        if layout.schedule == "zero-bubble":
            share *= min(k.layer.forward / (sum(k.layer) + k.redo_s) for k in self._kinds)
        mean_s = (min(self._each_s) * self._layers + sum(self._outer_s)) / stages
        filled_s = self._count * mean_s * waiting(stages, share) * self._scale
        return max(self.bottleneck_s, filled_s) + self._outside_s(layout)

    def plain_split_s(self, layout: Layout, counts: Counts) -> float:
        """A quick bound for that split: its slowest stage's work, without recomputation."""
        turn_s = max(map(self._plain_s, range(layout.pp), counts))
        return self._count * turn_s * self._scale + self._outside_s(layout)

    def _plain_s(self, index: int, count: int) -> float:
        return count * self._each_s[index] + self._outer_s[index]

    @cached_property
    def _by_time(self) -> Counts:
        layout = self._layout
        pinned = self._space.pins.layers_per_stage
        return pinned or self._balance(
            layout, lambda i, n: (0.0, self._plain_s(i, n)), self._even(layout)
        )

    def _outside_s(self, layout: Layout) -> float:
        """The least that a step takes beyond its layers: between its turns, and after them."""
        between_s = self._count * layout.chunks * self._least_between_s[layout.chunks > 1]
        return (between_s + self._update_s) * self._scale

    def splits(self, layout: Layout) -> list[Counts]:
        """Those that even out the stages' time, under each way that the engine recomputes."""
        pins, engine = self._space.pins, self._setting.engine
        if layout.pp == 1 or pins.layers_per_stage:
            return [pins.layers_per_stage or (self._layers,)]
        start = self._by_time if min(self._by_time) >= layout.chunks else self._even(layout)
        if self._space.observed:
            even = not engine.balances_stages and self._layers % layout.pp == 0
            return [self._even(layout) if even else start]
        roomy = not self.crowded and layout.schedule != "gpipe" and pins.recompute is None
        if roomy and start == self._by_time:
            return [start]
        costs = [self._least_cost(layout)]
        if engine.recomputes != "any" and pins.recompute is None:
            costs += [self._fixed_cost(layout, 0.0), self._fixed_cost(layout, 1.0)]
        return list(dict.fromkeys(self._balance(layout, cost, start) for cost in costs))

    def split_s(self, layout: Layout, counts: Counts) -> float:
        """A bound under that schedule, with that split."""
        redone = self._all_redone(layout, counts)
        if redone is None:
            return math.inf
        # Most stages are alike. The first and the last are not.
        kinds = list(zip(self._neighbourhoods, counts, redone, strict=True))
        priced = {kind: self._stage(layout, *kind) for kind in set(kinds)}
        paces, ends = zip(*map(priced.__getitem__, kinds), strict=True)
        turns_end_s = earliest_ends(layout, paces, self._count, self._alike)
        return (updated_s(turns_end_s, ends) + self._once_s) * self._scale

    def _all_redone(self, layout: Layout, counts: Counts) -> list[int] | None:
        pinned, rule = self._space.pins.recompute, self._setting.engine.recomputes
        if not self.crowded and layout.schedule != "gpipe" and pinned is None:
            return [0] * layout.pp
        redone = list(
            map(math.ceil, map(self._redone, range(layout.pp), counts, self._held(layout)))
        )
        if any(map(operator.gt, redone, counts)):
            return None
        if rule != "any" and pinned is None and any(redone):
            most = (
                max(counts)
                if rule == "all"
                else ceil_div(max(redone), layout.chunks) * layout.chunks
            )
            return [min(most, count) for count in counts]
        return redone

    def _stage(self, layout: Layout, index: int, count: int, redone: int) -> tuple[Pace, Ends]:
        line, is_last = self._lines[index], index == layout.pp - 1
        blocked, delays = sends_of(self._setting, layout, self._wires, index)
        # Its first chunk.
        layers, heads = ceil_div(count, layout.chunks), is_last and layout.chunks == 1
        first = [layers * a + heads * b for a, b in zip(line.layer, line.head, strict=True)]
        backward_s = first[1] + first[2] * (layout.schedule != "zero-bubble")
        backward_s += redone // layout.chunks * line.redo_s
        quickest = (first[0] + blocked[0], backward_s + blocked[1]) if self._alike else (0.0, 0.0)
        # All its chunks.
        parts = zip(line.layer, line.embedding, line.head, strict=True)
        forward_s, backward_s, weights_s = (
            count * a + (index == 0) * b + is_last * c for a, b, c in parts
        )
        whole = Turns(
            forward_s + layout.chunks * blocked[0],
            backward_s + layout.chunks * blocked[1] + redone * line.redo_s,
            weights_s,
        )
        blocks = tuple((kind, n * count // self._layers, 0) for kind, n, _ in self._blocks)
        units = self._content[:1] * (index == 0) + blocks + self._content[-1:] * is_last
        ends = line.state.ends(
            [units], whole, layout.chunks, self._count, edges=len(self._blocks) == 1
        )
        return Pace(*quickest, self._count * sum(whole), ends.before_s, delays), ends

    @cached_property
    def _neighbourhoods(self) -> list[int]:
        """For each stage, the first that has the same hardware, place and links."""
        firsts: dict[object, int] = {}
        wires, last = self._wires, self._layout.pp - 1
        keys = (
            (id(line), i == 0, i == last, wires[i], wires[i - 1])
            for i, line in enumerate(self._lines)
        )
        return [firsts.setdefault(key, index) for index, key in enumerate(keys)]

    @cached_property
    def _wires(self) -> list[float]:
        return wires_s(self._setting, self._layout, self._ranks, self._loads[0][0].tokens)

    @cached_property
    def _least_between_s(self) -> list[float]:
        """A chunk's sends and host time on the luckiest stage: with one chunk, and with several."""
        wires = [min(self._wires)] * self._layout.pp
        ways = (self._layout._replace(chunks=chunks) for chunks in (1, 2))
        return [sum(sends_of(self._setting, layout, wires, 0).blocked) for layout in ways]

    @cached_property
    def _once_s(self) -> float:
        return once_s(self._setting, self._layout, self._ranks[0], self._ranks[-1])

    @cached_property
    def _update_s(self) -> float:
        each = (k.state.ends([self._blocks], Turns(), 1, 1, edges=False) for k in self._kinds)
        return min(ends.update_s + ends.after_s for ends in each) / self._layout.pp + self._once_s

    @cached_property
    def _held_at_most(self) -> int:
        rows = ceil_div(self._setting.job.global_batch, self._layout.dp)
        return ceil_div(rows, self._layout.micro_batch)

    def _held(self, layout: Layout) -> Sequence[float]:
        return _held(
            Layout(pp=layout.pp, schedule=layout.schedule, chunks=layout.chunks), self._held_at_most
        )

    def _redone(self, index: int, count: int, held: float) -> float:
        """The fewest layers that the stage must recompute; above `count` if that is not enough."""
        room, pinned = self._lines[index].room, self._space.pins.recompute
        spare = room.spare - count * (room.state + held * room.kept)
        spare -= (index == 0) * room.embedding + (index == self._layout.pp - 1) * room.head
        needed = -spare / (held * max(room.kept - room.input, 1.0))
        if pinned is None and not (
            self._layout.selective and self._setting.engine.recomputes != "any"
        ):
            return max(0.0, needed)
        given = min(pinned, count) if isinstance(pinned, int) else count * (pinned == "full")
        return given if needed <= given else count + needed - given

    def _least_cost(self, layout: Layout) -> Callable[[int, int], tuple[float, float]]:
        held = self._held(layout)

        def cost(index: int, count: int) -> tuple[float, float]:
            redone = self._redone(index, count, held[index])
            turn_s = count * self._each_s[index] + min(redone, count) * self._lines[index].redo_s
            return max(0.0, redone - count), turn_s + self._outer_s[index]

        return cost

    def _fixed_cost(
        self, layout: Layout, share: float
    ) -> Callable[[int, int], tuple[float, float]]:
        """With that share of every stage's layers recomputed."""
        held = self._held(layout)

        def cost(index: int, count: int) -> tuple[float, float]:
            turn_s = count * (self._each_s[index] + share * self._lines[index].redo_s)
            excess = self._redone(index, count, held[index]) - share * count
            return max(0.0, excess), turn_s + self._outer_s[index]

        return cost

    def _even(self, layout: Layout) -> Counts:
        """Odd layers go to late stages, which hold fewer micro-batches."""
        each, odd = divmod(self._layers, layout.pp)
        return tuple(each + (layout.pp - 1 - odd <= i < layout.pp - 1) for i in range(layout.pp))

    def _balance(
        self, layout: Layout, cost: Callable[[int, int], tuple[float, float]], start: Counts
    ) -> Counts:
        """Moves layers from the costliest stage for as long as that lowers the largest cost."""
        counts, stages = list(start), range(layout.pp)
        now, more = ([cost(i, counts[i] + extra) for i in stages] for extra in (0, 1))
        while True:
            worst = now.index(max(now))
            best = min(reversed(stages), key=more.__getitem__)
            if counts[worst] == layout.chunks or more[best] >= now[worst]:
                return tuple(counts)
            for index, change in ((worst, -1), (best, 1)):
                counts[index] += change
                now[index], more[index] = cost(index, counts[index]), cost(index, counts[index] + 1)
