"""A layout's stages as straight lines in their number of layers.

It takes microseconds where the full cost model takes milliseconds, and errs on the low side, so
the search uses it both to deal the layers out and to rule layouts out.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from meshfit.training.assignment import even_counts
from meshfit.training.layout import Layout
from meshfit.training.memory import Footprint, Room
from meshfit.training.pipeline import Pace, earliest_ends
from meshfit.training.replica_time import Turns
from meshfit.training.schedule import turns_in_flight
from meshfit.training.setting import Content
from meshfit.training.space import Space
from meshfit.training.stage_time import replica_of, sends_of, state_of, wires_s
from meshfit.training.state_time import Ends, State
from meshfit.training.step_time import once_s, straggling, updated_s
from meshfit.units import ceil_div

Counts = tuple[int, ...]  # Each stage's layers.
_NUDGE = 1e-6


class _Line(NamedTuple):
    """One micro-batch on one kind of stage."""

    layer: Turns
    redo_s: float
    embedding: Turns
    head: Turns
    room: Room
    state: State
    spread: float  # Between the costliest kind of layer and the cheapest, over the mean.


def stage_ranks(layout: Layout) -> list[range]:
    """Stages take consecutive devices, so a tensor group is as close together as can be."""
    size = layout.stage_size
    return [range(index * size, (index + 1) * size) for index in range(layout.pp)]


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
        self._blocks, self._ranks = content[1:-1], stage_ranks(layout)
        places = list(map(self._setting.topology.first_like, self._ranks))
        lines = {ranks: self._line(ranks, content) for ranks in set(places)}
        self._lines = [lines[ranks] for ranks in places]
        self._each_s = [sum(line.layer) for line in self._lines]
        self._outer_s = [0.0] * layout.pp
        self._outer_s[0] += sum(self._lines[0].embedding)
        self._outer_s[-1] += sum(self._lines[-1].head)
        # Where layers differ, a stage may hold cheaper ones than the mean.
        doubt = max(line.spread for line in lines.values()) * (layout.pp - 1) / self._layers
        self._scale = straggling(self._setting) / (1 + doubt)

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
    def bottleneck_s(self) -> float:
        """A bound under any schedule and any split: the slowest stage's work, and the update."""
        return self._slowest_s(self._layout)

    def any_split_s(self, layout: Layout) -> float:
        """Tighter than `scheduled_s` where the schedule holds more activations, but slower."""
        return self._slowest_s(layout) + self._between_s(layout)

    def _between_s(self, layout: Layout) -> float:
        return self._count * layout.chunks * self._least_between_s[layout.chunks > 1] * self._scale

    def _slowest_s(self, layout: Layout) -> float:
        cost = self._least_cost(layout)
        counts = self._space.pins.layers_per_stage or self._balance(layout, cost)
        excess, turn_s = max(cost(index, count) for index, count in enumerate(counts))
        if excess:
            return math.inf
        return (self._count * turn_s + self._outside_s) * self._scale

    def scheduled_s(self, layout: Layout) -> float:
        """A bound under that schedule, with any split."""
        stages, share = layout.pp, 1 / (self._count * layout.chunks) if self._alike else 0.0
        if layout.schedule == "zero-bubble":
            share *= min(
                line.layer.forward / (sum(line.layer) + line.redo_s) for line in self._lines
            )
        # Each stage waits for `share` of the work of those before it.
        waiting = stages * share / (1 - (1 - share) ** stages) if share and stages > 1 else 1.0
        mean_s = (min(self._each_s) * self._layers + sum(self._outer_s)) / stages
        filled_s = (self._count * mean_s * waiting + self._outside_s) * self._scale
        return max(self.bottleneck_s, filled_s) + self._between_s(layout)

    def splits(self, layout: Layout) -> list[Counts]:
        """Those that even out the stages' time, under each way that the engine recomputes."""
        pins, engine = self._space.pins, self._setting.engine
        if layout.pp == 1 or pins.layers_per_stage:
            return [pins.layers_per_stage or (self._layers,)]
        costs = [self._least_cost(layout)]
        if self._space.observed:
            if not engine.balances_stages and self._layers % layout.pp == 0:
                return [self._even(layout)]
            costs = [self._fixed_cost(layout, 1.0)]
        elif engine.recomputes != "any" and pins.recompute is None:
            costs += [self._fixed_cost(layout, 0.0), self._fixed_cost(layout, 1.0)]
        return list(dict.fromkeys(self._balance(layout, cost) for cost in costs))

    def split_s(self, layout: Layout, counts: Counts) -> float:
        """A bound under that schedule, with that split."""
        held, last = self._held(layout), layout.pp - 1
        redone = [self._redone(i, n, held[i]) for i, n in enumerate(counts)]
        if any(r > n for r, n in zip(redone, counts, strict=True)):
            return math.inf
        rule = self._setting.engine.recomputes
        if rule != "any" and self._space.pins.recompute is None and max(redone) > 0:
            most = (
                self._layers
                if rule == "all"
                else ceil_div(math.ceil(max(redone)), layout.chunks) * layout.chunks
            )
            redone = [min(most, count) for count in counts]
        paces, ends, per_layer = (
            [],
            [],
            {line: self._ends(layout, line) for line in set(self._lines)},
        )
        for index, (line, count) in enumerate(zip(self._lines, counts, strict=True)):
            blocked, delays = sends_of(self._setting, layout, self._wires, index)
            first = ceil_div(count, layout.chunks)  # The layers of its first chunk.
            heads = index == last and layout.chunks == 1
            forward_s = first * line.layer.forward + heads * line.head.forward
            backward_s = first * line.layer.backward + heads * line.head.backward
            backward_s += redone[index] // layout.chunks * line.redo_s
            if layout.schedule != "zero-bubble":
                backward_s += first * line.layer.weights + heads * line.head.weights
            turn_s = (
                count * self._each_s[index] + redone[index] * line.redo_s + self._outer_s[index]
            )
            busy_s = self._count * (turn_s + layout.chunks * sum(blocked))
            ends.append(Ends._make(count * part_s for part_s in per_layer[line]))
            quickest = (
                (forward_s + blocked[0], backward_s + blocked[1]) if self._alike else (0.0, 0.0)
            )
            paces.append(Pace(*quickest, busy_s, ends[-1].before_s, delays))
        turns_end_s = earliest_ends(layout, paces, self._count, self._alike)
        return (updated_s(turns_end_s, ends) + self._once_s) * self._scale

    def _ends(self, layout: Layout, line: _Line) -> Ends:
        """For each layer. A longer backward hides more, so it is the longest that it could be."""
        longest = line.layer._replace(backward=line.layer.backward + line.redo_s)
        outer_s = max(self._outer_s) * layout.pp * (layout.pp + 1) / 2
        turn = Turns._make(self._layers * part_s + outer_s for part_s in longest)
        ends = line.state.ends([self._blocks], turn, layout.chunks, self._count, edges=False)
        return Ends._make(part_s / self._layers for part_s in ends)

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
    def _outside_s(self) -> float:
        """The least that a step takes beyond its turns."""
        layout = self._layout._replace(
            chunks=self._layers // self._layout.pp if self._layout.pp > 1 else 1
        )
        each = [self._ends(layout, line) for line in set(self._lines)]
        waits_s = min(ends.before_s + ends.reduce_s for ends in each) * (
            self._layers if layout.pp == 1 else 1
        )
        update_s = min(ends.update_s + ends.after_s for ends in each) * ceil_div(
            self._layers, layout.pp
        )
        return waits_s + update_s + self._once_s

    def _held(self, layout: Layout) -> list[float]:
        """The micro-batches whose activations each stage holds, on average over its chunks."""
        rows = ceil_div(self._setting.job.global_batch, layout.dp)
        count = ceil_div(rows, layout.micro_batch)
        turns = (turns_in_flight(layout, index, count) for index in range(layout.pp))
        return [min(held / layout.chunks, count) for held in turns]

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
            return max(0.0, excess) * (not self._space.observed), turn_s + self._outer_s[index]

        return cost

    def _even(self, layout: Layout) -> Counts:
        """Odd layers go to late stages, which hold fewer micro-batches."""
        each, odd = divmod(self._layers, layout.pp)
        return tuple(each + (layout.pp - 1 - odd <= i < layout.pp - 1) for i in range(layout.pp))

    def _balance(self, layout: Layout, cost: Callable[[int, int], tuple[float, float]]) -> Counts:
        """Moves layers from the costliest stage for as long as that lowers the largest cost."""
        counts, stages = list(self._even(layout)), range(layout.pp)
        now, more = ([cost(i, counts[i] + extra) for i in stages] for extra in (0, 1))
        while True:
            worst = now.index(max(now))
            best = min(reversed(stages), key=more.__getitem__)
            if counts[worst] == layout.chunks or more[best] >= now[worst]:
                return tuple(counts)
            for index, change in ((worst, -1), (best, 1)):
                counts[index] += change
                now[index], more[index] = cost(index, counts[index]), cost(index, counts[index] + 1)
