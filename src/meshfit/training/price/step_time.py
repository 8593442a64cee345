"""The time of a step, from the plan's schedule table."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import NamedTuple

from meshfit.hardware.topology import as_range
from meshfit.training.assignment import assign, even_counts
from meshfit.training.job import Load, Sample
from meshfit.training.layout import Layout
from meshfit.training.plan import Chunk, Plan
from meshfit.training.price.pipeline import StageClock, earliest_ends, run_table
from meshfit.training.price.replica_time import Times
from meshfit.training.price.setting import Setting
from meshfit.training.price.stage_time import StageTime, replica_of, sends_of, state_of, wires_s
from meshfit.training.price.state_time import Ends
from meshfit.training.price.volumes import tied_bytes
from meshfit.training.schedule import Turn, turn_numbers, turns

# A longer table than this is run to a few times its depth, and its steady pace gives the rest.
_MOST_TURNS, _DEPTHS = 2000, 2


class Placed(NamedTuple):
    """What pricing needs of a stage."""

    layout: Layout
    ranks: Sequence[int]
    chunks: tuple[Chunk, ...]
    recomputed: int = 0
    state_share: float | None = None  # The largest, where they differ.


class Lane(NamedTuple):
    """One replica's micro-batches, and its devices in each stage. None stands for the slowest."""

    loads: tuple[Load, ...]
    devices: tuple[tuple[str, ...], ...] | None = None


class Span(NamedTuple):
    turn: Turn
    start_s: float
    end_s: float


def straggling(setting: Setting) -> float:
    """The slowest of n devices is about sqrt(2 ln n) standard deviations below the mean."""
    return 1 + setting.constants.speed_spread * math.sqrt(2 * math.log(setting.cluster.size))


def once_s(setting: Setting, layout: Layout, first: Sequence[int], last: Sequence[int]) -> float:
    """The host's time between steps, the gradients' norm, and a tied embedding's two ends."""
    total_s = setting.constants.step_s
    total_s += setting.axis(first, layout.split.tp, layout.copies).all_reduce_s(0)
    if size := tied_bytes(setting, layout):
        total_s += setting.group(2, setting.topology.sends(first, last)).all_reduce_s(size)
    return total_s


def updated_s(turns_end_s: Sequence[float], ends: Sequence[Ends]) -> float:
    """Clipping needs every stage's gradients, so no update starts before the last has them."""
    reduced_s = max(end_s + each.reduce_s for end_s, each in zip(turns_end_s, ends, strict=True))
    return reduced_s + max(each.update_s + each.after_s for each in ends)


class Step:
    """Of lanes that wait for each other in every turn."""

    def __init__(self, setting: Setting, placed: Sequence[Placed], lanes: Sequence[Lane]) -> None:
        self._setting, self._layout = setting, placed[0].layout
        self._micro_batches = list(zip(*(lane.loads for lane in lanes), strict=True))
        self.micro_batches, counts = len(self._micro_batches), Counter(self._micro_batches)
        tokens = max(load.tokens for loads in counts for load in loads)
        wires = wires_s(setting, self._layout, [stage.ranks for stage in placed], tokens)
        priced = cache(partial(StageTime, counts=counts))  # Most stages are alike.
        self._stages = [
            priced(
                layout,
                setting.contents(chunks, recomputed),
                tuple(
                    replica_of(
                        setting, layout, ranks, lane.devices[index] if lane.devices else None
                    )
                    for lane in lanes
                ),
                state_of(setting, layout, ranks),
                sends_of(setting, layout, wires, index),
                state_share,
            )
            for index, (layout, ranks, chunks, recomputed, state_share) in enumerate(placed)
        ]
        paces = [stage.pace for stage in self._stages]
        self._earliest = earliest_ends(self._layout, paces, self.micro_batches, len(counts) == 1)
        self._once_s = once_s(setting, self._layout, placed[0].ranks, placed[-1].ranks)

    @property
    def loads(self) -> Counter[Load]:
        """The micro-batches of the lane with the most tokens."""
        lanes = zip(*self._micro_batches, strict=True)
        return Counter(max(lanes, key=lambda lane: sum(load.tokens for load in lane)))

    @property
    def least_s(self) -> float:
        """A bound in closed form."""
        return self._step_s(self._earliest)

    @cached_property
    def total_s(self) -> float:
        stages, count = self._layout.pp, self.micro_batches
        if stages == 1:
            return self.least_s
        short = _DEPTHS * stages + count % stages
        if 2 * count * stages * self._layout.chunks <= _MOST_TURNS or count <= 2 * short + stages:
            ends = self._table_ends_s(count)
        else:
            first, second = self._table_ends_s(short), self._table_ends_s(short + stages)
            periods = (count - short) / stages
            ends = [a + (b - a) * periods for a, b in zip(first, second, strict=True)]
        return self._step_s(list(map(max, ends, self._earliest)))

    @property
    def forward_s(self) -> float:
        """Of the forward turns alone: the busiest stage's, and one micro-batch in each other."""
        passes = self._layout.chunks * self.micro_batches
        each_s = [sum(clock.turns[:passes]) for clock in self._clocks(self.micro_batches)]
        return (max(each_s) + (sum(each_s) - max(each_s)) / passes) * straggling(self._setting)

    @cached_property
    def times(self) -> Times:
        """Where the busiest stage's step goes. The parts add up to the step's time."""
        stage, constants = max(self._stages, key=lambda s: s.pace.busy), self._setting.constants
        before_s, reduce_s, update_s, after_s = stage.ends
        ends = Times(launch=constants.step_s, update=update_s, data=before_s + reduce_s + after_s)
        times, level_s = (
            stage.causes(constants.turn_s).plus(ends),
            self.total_s / straggling(self._setting),
        )
        waiting = "pipeline" if self._layout.pp > 1 else "data"
        rest = {waiting: max(0.0, level_s - sum(times)), "stragglers": self.total_s - level_s}
        return times.plus(Times(**rest))

    def timeline(self, most: int) -> list[list[Span]]:
        """Each stage's turns, in a step of at most `most` micro-batches."""
        layout, count = self._layout, min(most, self.micro_batches)
        clocks, scale = self._clocks(count), straggling(self._setting)
        ends = run_table(layout, clocks, count)
        return [
            [
                Span(turn, scale * (ends[i][n] - clocks[i].turns[n]), scale * ends[i][n])
                for turn, n in zip(
                    turns(layout, i, count), turn_numbers(layout, i, count), strict=True
                )
            ]
            for i in range(layout.pp)
        ]

    def _clocks(self, count: int) -> list[StageClock]:
        """For a table of `count` micro-batches, picked evenly."""
        picks = [self._micro_batches[i * self.micro_batches // count] for i in range(count)]
        clocks = {stage: stage.clock(picks) for stage in set(self._stages)}
        return [clocks[stage] for stage in self._stages]

    def _table_ends_s(self, count: int) -> list[float]:
        return list(map(max, run_table(self._layout, self._clocks(count), count)))

    def _step_s(self, turns_end_s: Sequence[float]) -> float:
        ends = [stage.ends for stage in self._stages]
        return (updated_s(turns_end_s, ends) + self._once_s) * straggling(self._setting)


def even_lanes(setting: Setting, layout: Layout) -> list[Lane]:
    """The replica that has the most, when all samples are alike."""
    job, counts = setting.job, even_counts(setting.job, layout.dp, layout.micro_batch)
    return [Lane(sum(((job.typical_load.times(rows),) * n for rows, n in counts), ()))]


def placed_stages(plan: Plan) -> list[Placed]:
    return [
        Placed(
            plan.layout(s),
            as_range(s.ranks),
            s.chunks,
            s.recomputed_layers,
            max(s.state_fractions) / s.cp if s.state_shares else None,
        )
        for s in plan.stages
    ]


def price_step(plan: Plan, setting: Setting, samples: Sequence[Sample] | None = None) -> Step:
    """Without `samples`, a step of typical ones."""
    placed, first = placed_stages(plan), plan.stages[0]
    if samples is None and first.batch_shares is None:
        return Step(setting, placed, even_lanes(setting, placed[0].layout))
    samples = samples or [plan.job.typical_sample] * plan.job.global_batch
    micro_batches = assign(plan, [sample.tokens for sample in samples])
    held: list[list[list[Sample]]] = [[[] for _ in micro_batches] for _ in range(first.dp)]
    for index, pieces in enumerate(micro_batches):
        for piece in pieces:
            held[piece.replica][index].append(samples[piece.sample])
    devices = zip(
        *(
            [tuple(d.id for d in setting.topology.devices(r)) for r in s.replicas]
            for s in plan.stages
        ),
        strict=True,
    )
    loads = (tuple(map(Load.of, replica)) for replica in held)
    lanes = list(dict.fromkeys(map(Lane, loads, devices)))
    # Replicas that share weights or tokens in every turn wait for each other in every turn.
    in_step = any(stage.sharding >= 2 or stage.ep > 1 for stage in plan.stages)
    steps = (
        Step(setting, placed, crew) for crew in ([lanes] if in_step else [[one] for one in lanes])
    )
    return max(steps, key=lambda step: step.total_s)
