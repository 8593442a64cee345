"""Deals a layout's layers out to its stages, each recomputing as little as lets it fit."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from meshfit.training.job import Load
from meshfit.training.layout import Layout
from meshfit.training.memory import Footprint, RankMemory
from meshfit.training.plan import Chunk, Plan, Stage
from meshfit.training.replica_time import Replica
from meshfit.training.space import Space
from meshfit.training.step_time import Placed, even_lanes, replica_of
from meshfit.units import ceil_div

Counts = tuple[int, ...]
# By the number of stages: how far from the balanced split the others that are tried may be.
_REACH = {2: 20, 3: 3, 4: 1}


class Candidate(NamedTuple):
    stages: list[Placed]
    tightest: RankMemory

    @property
    def fits(self) -> bool:
        return self.tightest.excess_gib <= 0


def stage_ranks(layout: Layout) -> list[range]:
    """Stages take consecutive devices, so a tensor group is as close together as can be."""
    size = layout.stage_size
    return [range(index * size, (index + 1) * size) for index in range(layout.pp)]


def as_plan(space: Space, placed: Sequence[Placed]) -> Plan:
    setting, layout = space.setting, placed[0].layout
    stages = [
        Stage(
            chunks=stage.chunks,
            ranks=tuple(stage.ranks),
            recomputed_layers=stage.recomputed,
            **layout.split._asdict(),
            **{name: getattr(layout, name) for name in ("dp", "zero", "shard_width", "selective")},
        )
        for stage in placed
    ]
    return Plan(
        engine=setting.engine.name,
        year=setting.year,
        options=setting.options,
        job=setting.job,
        schedule=layout.schedule,
        micro_batch=layout.micro_batch,
        stages=tuple(stages),
        model=setting.model,
        cluster=setting.cluster,
        profile=setting.own_profile,
    )


class Placer:
    def __init__(self, space: Space, layout: Layout) -> None:
        self._space, self._setting, self._layout = space, space.setting, layout
        self._ranks, self._layers = stage_ranks(layout), space.setting.model.layers
        self._fitted = cache(self._least_recomputed)
        self._footprints = [
            [
                space.setting.kept(Footprint, layout, d.id)
                for d in space.setting.topology.devices(ranks)
            ]
            for ranks in self._ranks
        ]

    def balanced(self) -> list[Counts]:
        """The splits that even out the stages' time, with and without regard to memory."""
        pins, layout = self._space.pins, self._layout
        if layout.pp == 1 or pins.layers_per_stage:
            return [pins.layers_per_stage or (self._layers,)]
        if self._space.observed:
            even = not (self._setting.engine.balances_stages or self._layers % layout.pp)
            return [self._even() if even else self._by_time]
        found = [self._by_time]
        if self._least_of(self._by_time).count(0) < layout.pp or not self.place(self._by_time).fits:
            found.append(self._balance(self._by_time, self._time_that_fits))
            if self._setting.engine.recomputes != "any" and pins.recompute is None:
                found.append(self._balance(self._by_time, self._excess_unrecomputed))
        return list(dict.fromkeys(found))

    def nearby(self) -> Iterator[Counts]:
        """In a short pipeline, an uneven split can win by filling sooner or reducing less."""
        layout, space = self._layout, self._space
        if layout.pp not in _REACH or space.pins.layers_per_stage or space.observed:
            return
        reach, tried = _REACH[layout.pp], self.balanced()
        for moves in itertools.product(range(-reach, reach + 1), repeat=layout.pp):
            counts = tuple(map(sum, zip(tried[min(1, len(tried) - 1)], moves, strict=True)))
            if not sum(moves) and min(counts) >= layout.chunks and counts not in tried:
                yield counts

    def slowest_stage_s(self, counts: Counts) -> float:
        """A micro-batch's time there, without recomputation."""
        return max(self._time_s(i, chunks, 0) for i, chunks in enumerate(self._chunks(counts)))

    def place(self, counts: Counts) -> Candidate:
        layout, every = self._layout, self._chunks(counts)
        redone, rule = self._least_of(counts), self._setting.engine.recomputes
        if rule != "any" and any(redone) and self._space.pins.recompute is None:
            most = (
                self._layers
                if rule == "all"
                else ceil_div(max(redone), layout.chunks) * layout.chunks
            )
            redone = [min(most, count) for count in counts]
        stages = [Placed(layout, *each) for each in zip(self._ranks, every, redone, strict=True)]
        memories = (
            self._memory(i, stage.chunks, stage.recomputed) for i, stage in enumerate(stages)
        )
        return Candidate(stages, max(memories, key=lambda rank: rank.excess_gib))

    def _least_of(self, counts: Counts) -> list[int]:
        return [self._fitted(i, chunks)[0] for i, chunks in enumerate(self._chunks(counts))]

    def _chunks(self, counts: Counts) -> list[tuple[Chunk, ...]]:
        """Stages take chunks in turn. A stage's earlier chunks get its odd layers."""
        pieces = self._layout.chunks
        sizes = ((count + pieces - 1 - c) // pieces for c in range(pieces) for count in counts)
        ordered = list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))
        return [tuple(ordered[index :: len(counts)]) for index in range(len(counts))]

    def _nominal(self, index: int, count: int) -> tuple[Chunk, ...]:
        """Where the stage's layers would be if the other stages shared the rest evenly."""
        stages, pieces = self._layout.pp, self._layout.chunks
        rest, taken, chunks = self._layers - count, 0, []
        for piece in range(pieces):
            start = taken + ceil_div(rest * (piece * (stages - 1) + index), pieces * (stages - 1))
            size = (count + pieces - 1 - piece) // pieces
            chunks.append((start, start + size))
            taken += size
        return tuple(chunks)

    def _even(self) -> Counts:
        """Odd layers go to late stages, which hold fewer micro-batches; engines' own go early."""
        stages = self._layout.pp
        each, odd = divmod(self._layers, stages)
        first = 0 if self._space.observed else stages - 1 - odd
        return tuple(each + (first <= index < first + odd) for index in range(stages))

    @cached_property
    def _by_time(self) -> Counts:
        return self._balance(self._even(), lambda i, chunks: (self._time_s(i, chunks, 0),))

    def _time_that_fits(self, index: int, chunks: tuple[Chunk, ...]) -> tuple[float, ...]:
        redone, rank = self._fitted(index, chunks)
        return max(0.0, rank.excess_gib), self._time_s(index, chunks, redone)

    def _excess_unrecomputed(self, index: int, chunks: tuple[Chunk, ...]) -> tuple[float, ...]:
        return max(0.0, self._memory(index, chunks, 0).excess_gib), self._time_s(index, chunks, 0)

    def _balance(
        self, start: Counts, cost: Callable[[int, tuple[Chunk, ...]], tuple[float, ...]]
    ) -> Counts:
        """Moves layers from the costliest stage for as long as that lowers the largest cost."""
        counts, stages = list(start), range(len(start))
        order = 1 if self._space.observed else -1

        @cache
        def at(index: int, count: int) -> tuple[float, ...]:
            return (
                *(round(part, 12) for part in cost(index, self._nominal(index, count))),
                order * index,
            )

        while True:
            worst = max(stages, key=lambda i: at(i, counts[i]))
            if counts[worst] == self._layout.chunks:
                return tuple(counts)
            best = min((i for i in stages if i != worst), key=lambda i: at(i, counts[i] + 1))
            if at(best, counts[best] + 1)[:-1] >= at(worst, counts[worst])[:-1]:
                return tuple(counts)
            counts[worst] -= 1
            counts[best] += 1

    @cached_property
    def _replicas(self) -> list[Replica]:
        return [replica_of(self._setting, self._layout, ranks) for ranks in self._ranks]

    @cached_property
    def _load(self) -> Load:
        return even_lanes(self._setting, self._layout)[0].loads[-1]

    def _time_s(self, index: int, chunks: tuple[Chunk, ...], redone: int) -> float:
        replica, selective = self._replicas[index], self._layout.selective
        contents = self._setting.contents(chunks, redone)
        return sum(sum(replica.turns(content, self._load, selective)) for content in contents)

    def _memory(self, index: int, chunks: tuple[Chunk, ...], redone: int) -> RankMemory:
        each = [footprint.at(index, chunks, redone) for footprint in self._footprints[index]]
        return each[0] if len(each) == 1 else max(each, key=lambda rank: rank.excess_gib)

    def _least_recomputed(self, index: int, chunks: tuple[Chunk, ...]) -> tuple[int, RankMemory]:
        layers, pinned = sum(stop - start for start, stop in chunks), self._space.pins.recompute
        count = min(pinned, layers) if isinstance(pinned, int) else layers * (pinned == "full")
        rank = self._memory(index, chunks, count)
        exclusive = self._layout.selective and self._setting.engine.recomputes != "any"
        if pinned is not None or rank.excess_gib <= 0 or exclusive:
            return count, rank
        count = bisect.bisect_left(
            range(layers), True, lo=1, key=lambda n: self._memory(index, chunks, n).excess_gib <= 0
        )
        return count, self._memory(index, chunks, count)


def placements(space: Space, layout: Layout) -> Iterator[tuple[Placer, list[Candidate]]]:
    """The balanced candidates; with selective recomputation too, if memory is short without."""
    pinned = space.pins.recompute
    placer = Placer(space, layout._replace(selective=pinned == "selective"))
    found = list(map(placer.place, placer.balanced()))
    yield placer, found
    short = any(not c.fits or any(stage.recomputed for stage in c.stages) for c in found)
    selective = layout._replace(selective=True)
    if pinned is None and short and space.allows(selective):
        placer = Placer(space, selective)
        yield placer, list(map(placer.place, placer.balanced()))
