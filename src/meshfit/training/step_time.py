"""The time of a step, from the plan's schedule table."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from meshfit.hardware.topology import as_range
from meshfit.training.assignment import assign, even_counts
from meshfit.training.job import Load, Sample
from meshfit.training.layout import Layout
from meshfit.training.pipeline import StageClock, run_table
from meshfit.training.plan import Chunk, Plan
from meshfit.training.replica_time import Replica, Times, Turns
from meshfit.training.schedule import Turn, ahead, turn_numbers, turns
from meshfit.training.setting import Setting
from meshfit.training.state_time import Ends, State
from meshfit.training.work import EMBEDDING_KIND

# A longer table than this is run to a few times its depth, and its steady pace gives the rest.
_MOST_TURNS, _DEPTHS = 6000, 3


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


def replica_of(
    setting: Setting, layout: Layout, ranks: Sequence[int], devices: tuple[str, ...] | None = None
) -> Replica:
    ranks = setting.topology.first_like(ranks)
    devices = devices or tuple(device.id for device in setting.topology.devices(ranks))
    return setting.kept(Replica, layout.split, ranks, devices)


def state_of(setting: Setting, layout: Layout, ranks: Sequence[int]) -> State:
    layout = layout._replace(micro_batch=1, schedule="1f1b", selective=False)
    return setting.kept(State, layout, setting.topology.first_like(ranks))


def straggling(setting: Setting) -> float:
    """The slowest of n devices is about sqrt(2 ln n) standard deviations below the mean."""
    return 1 + setting.constants.speed_spread * math.sqrt(2 * math.log(setting.cluster.size))


class _Stage:
    """One stage's turns, for the slowest of some lanes that wait for each other in every turn."""

    def __init__(
        self, setting: Setting, stages: Sequence[Placed], index: int, lanes: Sequence[Lane]
    ) -> None:
        layout, ranks, chunks, recomputed, state_share = stages[index]
        self._selective = layout.selective
        self.contents, state = (
            setting.contents(chunks, recomputed),
            state_of(setting, layout, ranks),
        )
        replicas = [
            replica_of(setting, layout, ranks, lane.devices and lane.devices[index])
            for lane in lanes
        ]
        # What the lanes have in one micro-batch, and in how many micro-batches that is so.
        self._batches = list(zip(*(lane.loads for lane in lanes), strict=True))
        self.counts = Counter(self._batches)
        tokens = max(load.tokens for loads in self.counts for load in loads)
        self.sends = [_send_s(setting, stages, index, step, tokens) for step in (1, -1)]
        hides = setting.engine.overlaps_sends or (
            setting.engine.overlaps_data and layout.chunks > 1
        )
        blocking = 1 - hides * setting.constants.overlap_share
        self.delays = [send_s * (1 - blocking) for send_s in self.sends]
        self.blocked_s = blocking * sum(self.sends)
        host_s = setting.constants.turn_s
        extra = [host_s + blocking * send_s for send_s in self.sends]

        def priced(chunk: int, replica: Replica, load: Load) -> Turns:
            content = self.contents[chunk]
            forward_s, backward_s, weights_s = state.turns(
                content, replica.turns(content, load, layout.selective)
            )
            if layout.schedule != "zero-bubble":
                backward_s, weights_s = backward_s + weights_s, 0.0
            return Turns(forward_s + extra[0], backward_s + extra[1], weights_s)

        self.turns: dict[tuple[Load, ...], list[Turns]] = {}
        self._slowest: dict[tuple[Load, ...], tuple[Replica, Load]] = {}
        for loads in self.counts:
            each = {
                pair: [priced(chunk, *pair) for chunk in range(len(chunks))]
                for pair in zip(replicas, loads, strict=True)
            }
            self._slowest[loads] = max(each, key=lambda pair: sum(map(sum, each[pair])))
            self.turns[loads] = each[self._slowest[loads]]
        self.busy_s = sum(n * sum(map(sum, self.turns[loads])) for loads, n in self.counts.items())
        # The micro-batch that takes the least, in the first chunk and in all.
        lightest = min(self.turns.values(), key=lambda found: sum(map(sum, found)))
        self.first, self.whole = lightest[0], Turns._make(map(sum, zip(*lightest, strict=True)))
        self.ends: Ends = state.ends(self.contents, self.whole, len(self._batches), state_share)
        self._host_s = 2 * host_s

    def clock(self, picks: Sequence[int]) -> StageClock:
        """For a table of just the micro-batches `picks`."""
        each = [self.turns[self._batches[pick]] for pick in picks]
        chunks = range(len(self.contents))
        durations = [found[c][kind] for kind in range(3) for c in chunks for found in each]
        return StageClock(durations, self.ends.before_s, *self.delays)

    def causes(self) -> Times:
        times = Times()
        for loads, count in self.counts.items():
            replica, load = self._slowest[loads]
            for content in self.contents:
                times = times.plus(replica.causes(content, load, self._selective), count)
        passes = len(self._batches) * len(self.contents)
        times = times.plus(Times(launch=self._host_s, pipeline=self.blocked_s), passes)
        return times._replace(data=max(0.0, self.busy_s - sum(times)))


def _send_s(
    setting: Setting, stages: Sequence[Placed], index: int, step: int, tokens: int
) -> float:
    layout, ranks = stages[index][:2]
    if layout.pp == 1 or (layout.chunks == 1 and not 0 <= index + step < layout.pp):
        return 0.0
    link = setting.group(2, setting.topology.sends(ranks, stages[(index + step) % layout.pp].ranks))
    size = tokens / layout.split.cp * setting.model.hidden * setting.value_bytes
    # Each tensor rank sends its own part. If they hold the same values, they gather them again.
    again_s = 0.0
    if not layout.split.sequence_parallel:
        again_s = setting.axis(ranks, 1, layout.split.tp).gather_s(size)
    return link.send_s(size / layout.split.tp) + again_s


class Step:
    def __init__(self, setting: Setting, placed: Sequence[Placed], lanes: Sequence[Lane]) -> None:
        self._setting, self._placed, self._layout = setting, placed, placed[0].layout
        self._stages = [_Stage(setting, placed, index, lanes) for index in range(len(placed))]
        self._count = len(lanes[0].loads)

    @cached_property
    def least_s(self) -> float:
        """A bound in closed form: for some stage, the way there, all its work, and the way back."""
        return self._with_ends_s(self._least_ends_s())

    @cached_property
    def total_s(self) -> float:
        layout, count = self._layout, self._count
        ends = self._least_ends_s()  # Without a pipeline, that is exact.
        short = _DEPTHS * layout.pp + count % layout.pp
        if layout.pp > 1:
            if (
                2 * count * layout.pp * layout.chunks <= _MOST_TURNS
                or count <= 2 * short + layout.pp
            ):
                found = self._table_ends_s(count)
            else:
                first, second = self._table_ends_s(short), self._table_ends_s(short + layout.pp)
                periods = (count - short) / layout.pp
                found = [a + (b - a) * periods for a, b in zip(first, second, strict=True)]
            ends = list(map(max, ends, found))
        return self._with_ends_s(ends)

    @cached_property
    def times(self) -> Times:
        """Where the busiest stage's step goes. The parts add up to the step's time."""
        stage, level_s = (
            max(self._stages, key=lambda s: s.busy_s),
            self.total_s / straggling(self._setting),
        )
        before_s, reduce_s, update_s, after_s = stage.ends
        ends = Times(
            launch=self._setting.constants.step_s,
            update=update_s,
            data=before_s + reduce_s + after_s,
        )
        times = stage.causes().plus(ends)
        waiting = "pipeline" if self._layout.pp > 1 else "data"
        rest = {waiting: max(0.0, level_s - sum(times)), "stragglers": self.total_s - level_s}
        return times.plus(Times(**rest))

    def timeline(self, most: int) -> list[list[Span]]:
        """Each stage's turns, in a step of at most `most` micro-batches."""
        layout, count = self._layout, min(most, self._count)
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
        picks = [i * self._count // count for i in range(count)]
        return [stage.clock(picks) for stage in self._stages]

    def _table_ends_s(self, count: int) -> list[float]:
        return list(map(max, run_table(self._layout, self._clocks(count), count)))

    def _least_ends_s(self) -> list[float]:
        """The earliest that each stage can end its last turn."""
        layout, stages, count = self._layout, self._stages, self._count
        forwards = [s.first.forward + s.delays[0] for s in stages]
        arrivals = list(itertools.accumulate(forwards, initial=stages[0].ends.before_s))
        ends, later_s, drained_s = [], 0.0, 0.0
        for index in reversed(range(layout.pp)):
            stage = stages[index]
            own_s = stage.first.forward + stage.first.backward
            end_s = max(arrivals[index], stage.ends.before_s) + stage.busy_s
            if layout.schedule == "gpipe":
                end_s += later_s
            elif layout.schedule != "zero-bubble" and layout.chunks == 1:
                # The first backward waits for a trip through the later stages, and so does the last.
                lead = ahead(layout, index, count)
                if count > lead and len(stage.counts) == 1:
                    end_s += max(0.0, later_s - (lead - 1) * stage.first.forward)
                    end_s += max(0.0, later_s - (lead - 1) * stage.first.backward)
            end_s = max(end_s, drained_s + stage.first.backward)
            ends.append(end_s)
            # A zero-bubble stage ends on turns that no other stage waits for.
            drained_s = 0.0 if layout.schedule == "zero-bubble" else end_s + stage.delays[1]
            later_s += own_s + stage.delays[1] + (stages[index - 1].delays[0] if index else 0.0)
        return ends[::-1]

    def _with_ends_s(self, ends: Sequence[float]) -> float:
        stages = self._stages
        reduced_s = max(
            end_s + stage.ends.reduce_s for end_s, stage in zip(ends, stages, strict=True)
        )
        # Clipping needs every stage's gradients, so no update starts before the last has them.
        updated_s = max(stage.ends.update_s + stage.ends.after_s for stage in stages)
        return (reduced_s + self._once_s + updated_s) * straggling(self._setting)

    @cached_property
    def _once_s(self) -> float:
        """The host's turn between steps, the gradients' norm, and a tied embedding's two ends."""
        setting, layout = self._setting, self._layout
        first, last = self._placed[0].ranks, self._placed[-1].ranks
        once_s = setting.constants.step_s + setting.axis(
            first, layout.split.tp, layout.copies
        ).all_reduce_s(0)
        if setting.model.tied_head and layout.pp > 1:
            size = setting.works(layout.split)[EMBEDDING_KIND].parameters * setting.gradient_bytes
            shards = layout.shards if setting.level(layout) >= 2 else 1
            once_s += setting.group(2, setting.topology.sends(first, last)).all_reduce_s(
                size / shards
            )
        return once_s


def even_lanes(setting: Setting, layout: Layout) -> list[Lane]:
    """The replica that has the most, when all samples are alike."""
    job = setting.job
    load, counts = job.typical_load, even_counts(job, layout.dp, layout.micro_batch)
    return [
        Lane(tuple(itertools.chain.from_iterable([load.times(rows)] * n for rows, n in counts)))
    ]


def placed_stages(plan: Plan) -> list[Placed]:
    return [
        Placed(
            plan.layout(s),
            as_range(s.ranks),
            s.chunks,
            s.recomputed_layers,
            s.state_shares and max(s.state_fractions) / s.cp,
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
