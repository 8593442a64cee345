"""The time of a step, found by walking the plan's schedule table."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from meshfit.cost.collectives import Ring, slowest_ring
from meshfit.cost.kernels import Kernels
from meshfit.training.assignment import assign
from meshfit.training.job import Sample
from meshfit.training.plan import EMBEDDING, Plan
from meshfit.training.schedule import Do, Turn, operations, turns
from meshfit.training.unit_time import (
    ADD_PASSES,
    Passes,
    Times,
    block_passes,
    head_passes,
    update_s,
)
from meshfit.training.work import FP32_BYTES, stage_work
from meshfit.units import ceil_div


class _Task(NamedTuple):
    """One micro-batch on one kind of device."""

    device: str
    load: Sample


class _PricedTurn(NamedTuple):
    times: Times
    total_s: float
    send_s: float


class StagePricer:
    """Prices one stage's turns. Most are alike, so each kind is priced once."""

    def __init__(self, plan: Plan, index: int) -> None:
        self.plan, self.index, self.stage = plan, index, plan.stages[index]
        slots = plan.cluster.slots
        devices = {slots[rank].device.id: slots[rank].device for rank in self.stage.ranks}
        self.kernels = {name: Kernels.of(d, plan.job.precision) for name, d in devices.items()}
        some = next(iter(self.kernels.values()))
        self.profile, self.value_bytes = some.profile, some.value_bytes
        self.works = stage_work(plan, self.stage, self.value_bytes)
        self.recomputed = self.stage.recomputed_units
        self._passes: dict[tuple[_Task, int, bool], Passes] = {}
        self._turns: dict[object, _PricedTurn] = {}

    @cached_property
    def replica_devices(self) -> list[str]:
        """The slowest device of each replica, which sets its pace."""
        slots = self.plan.cluster.slots
        return [
            min((slots[r].device.id for r in ranks), key=lambda d: self.kernels[d].flops_per_s)
            for ranks in self.stage.replicas
        ]

    @cached_property
    def tensor_ring(self) -> Ring:
        return slowest_ring(self.plan.cluster, self.profile, self.stage.replicas)

    @cached_property
    def data_ring(self) -> Ring:
        groups = tuple(zip(*self.stage.replicas, strict=True))
        return slowest_ring(self.plan.cluster, self.profile, groups)

    def ring_to(self, other: int) -> Ring:
        pairs = tuple(zip(self.stage.ranks, self.plan.stages[other].ranks, strict=False))
        return slowest_ring(self.plan.cluster, self.profile, pairs)

    def compute(self, task: _Task, unit: int, backward: bool) -> Times:
        """One unit's forward or backward, with the tensor ranks' exchanges, which block it."""
        work, redone = self.works[unit], unit in self.recomputed
        key = (task, id(work), redone)  # Blocks of one kind share their `Work`.
        if key not in self._passes:
            price = head_passes if unit == self.plan.head else block_passes
            forward, back = price(self.kernels[task.device], work, task.load)
            size = self._hidden_bytes(task)
            tensor_s = work.exchanges * self.tensor_ring.gather_s(size) if size else 0.0
            self._passes[key] = Passes(
                forward._replace(tensor=tensor_s),
                back._replace(tensor=tensor_s * (1 + redone), recompute=redone * sum(forward)),
            )
        return self._passes[key][backward]

    def compute_s(self, device: str, load: Sample, units: Iterable[int] | None = None) -> float:
        """One micro-batch through the stage's units and back, if it never had to wait."""
        task, units = _Task(device, load), self.works if units is None else units
        return sum(sum(self.compute(task, unit, b)) for unit in units for b in (False, True))

    def _hidden_bytes(self, task: _Task) -> int:
        return task.load.tokens * self.plan.model.hidden * self.value_bytes

    def turn(self, turn: Turn, micro_batches: int, tasks: frozenset[_Task]) -> _PricedTurn:
        """The turn on whichever of `tasks` is the slowest."""
        # Only the first forward and the last backward of a step may differ from the others.
        special = turn.micro_batch == (micro_batches - 1 if turn.backward else 0)
        key = (turn.backward, turn.chunk, special, tasks)
        if key not in self._turns:
            walks = (self._walk(turn, micro_batches, task) for task in tasks)
            self._turns[key] = max(walks, key=lambda priced: priced.total_s)
        return self._turns[key]

    def update(self) -> Times:
        stage, parameters = self.stage, sum(work.parameters for work in self.works.values())
        share = max(stage.state_fractions) if stage.sharding else 1.0
        # Level 1 also has the other replicas' slices of the gradient to clear.
        cleared = parameters * (1 - share) if stage.sharding == 1 else 0
        slowest_s = max(
            update_s(kernels, parameters * share) + kernels.memory_s(cleared * FP32_BYTES)
            for kernels in self.kernels.values()
        )
        tied_s, last = 0.0, len(self.plan.stages) - 1
        if self.plan.model.tied_head and last and self.index in (0, last):
            rows = ceil_div(self.plan.model.vocab, stage.tp)
            size = rows * self.plan.model.hidden * FP32_BYTES * share
            tied_s = self.ring_to(last - self.index).all_reduce_s(size)
        return Times(update=slowest_s, data=self.data_ring.all_reduce_s(0), pipeline=tied_s)

    def _walk(self, turn: Turn, micro_batches: int, task: _Task) -> _PricedTurn:
        """Two clocks: the device's, and that of the wire which gathers and reductions share."""
        kernels = self.kernels[task.device]
        computed: Counter[Times] = Counter()
        gathered_at: dict[int, float] = {}
        now = wire_free_at = reduced_at = send_s = 0.0
        for do, _, unit in operations(self.plan, self.stage, turn, micro_batches):
            work = self.works[unit]
            if do in (Do.FORWARD, Do.BACKWARD):
                times = self.compute(task, unit, turn.backward)
                computed[times] += 1
                now = max(now, gathered_at.get(unit, 0.0)) + sum(times)
            elif do is Do.GATHER:
                wire_s = self.data_ring.gather_s(work.parameters * self.value_bytes)
                gathered_at[unit] = wire_free_at = max(now, wire_free_at) + wire_s
                now += wire_s * (1 - self.profile.overlap)
            elif do is Do.REDUCE:
                wire_s, local_s = self._reduction_s(kernels, work.parameters * FP32_BYTES)
                now = max(now, reduced_at)
                reduced_at = wire_free_at = max(now, wire_free_at) + wire_s
                now += wire_s * (1 - self.profile.overlap) + local_s
            elif do is Do.SEND:
                link = self.ring_to(self.index + (-1 if turn.backward else 1))
                send_s = link.send_s(self._hidden_bytes(task) / self.stage.tp)
        total_s, times = max(now, wire_free_at), Times()
        for each, count in computed.items():
            times = times.plus(each, count)
        return _PricedTurn(times._replace(data=max(0.0, total_s - sum(times))), total_s, send_s)

    def _reduction_s(self, kernels: Kernels, size: int) -> tuple[float, float]:
        """The time on the wire, and the device's own."""
        level, dp = self.stage.sharding, self.stage.dp
        wire_s = self.data_ring.gather_s(size) if level else self.data_ring.all_reduce_s(size)
        # NCCL adds as it transfers. Levels 2 and 3 also clear a buffer, and add to their slice.
        added = (size * (dp - 1) / dp if self.plan.cluster.on_cpu else 0) * ADD_PASSES
        own = size + ADD_PASSES * size / dp if level >= 2 else 0
        return wire_s, kernels.memory_s(added + own)


def step_times(plan: Plan, samples: Sequence[Sample] | None = None) -> Times:
    """Where the busiest stage's step goes. The parts add up to the step's time."""
    if samples is None:
        samples = [plan.job.typical_sample] * plan.job.global_batch
    pricers = [StagePricer(plan, index) for index in range(len(plan.stages))]
    loads = _loads(plan, samples)
    devices = zip(*(pricer.replica_devices for pricer in pricers), strict=True)
    lanes = set(zip(devices, loads, strict=True))
    # Replicas that share weights or gradients in every turn wait for each other in every turn.
    in_step = any(stage.sharding >= 2 for stage in plan.stages)
    crews = [lanes] if in_step else [{lane} for lane in lanes]
    return max((_simulate(plan, pricers, crew) for crew in crews), key=sum)


def _loads(plan: Plan, samples: Sequence[Sample]) -> list[tuple[Sample, ...]]:
    """What each replica has in each micro-batch."""
    micro_batches = assign(plan, [sample.tokens for sample in samples])
    held: list[list[list[Sample]]] = [[[] for _ in micro_batches] for _ in range(plan.stages[0].dp)]
    for index, pieces in enumerate(micro_batches):
        for piece in pieces:
            held[piece.replica][index].append(samples[piece.sample])
    return [tuple(map(Sample.join, replica)) for replica in held]


def _simulate(
    plan: Plan, pricers: list[StagePricer], crew: set[tuple[tuple[str, ...], tuple[Sample, ...]]]
) -> Times:
    count = len(next(iter(crew))[1])
    queues = []
    for index, pricer in enumerate(pricers):
        tasks = [
            frozenset(_Task(devices[index], loads[m]) for devices, loads in crew)
            for m in range(count)
        ]
        order = turns(plan, index, count)
        queues.append([(turn, pricer.turn(turn, count, tasks[turn.micro_batch])) for turn in order])
    updates = [pricer.update() for pricer in pricers]
    # Clipping needs every stage's gradients, so no update starts before the last backward ends.
    step_s = _last_turn_ends_s(plan, queues) + max(map(sum, updates))

    busiest = max(range(len(queues)), key=lambda i: sum(p.total_s for _, p in queues[i]))
    times = updates[busiest]
    for priced, repeats in Counter(priced for _, priced in queues[busiest]).items():
        times = times.plus(priced.times, repeats)
    return times._replace(pipeline=times.pipeline + max(0.0, step_s - sum(times)))


def _last_turn_ends_s(plan: Plan, queues: list[list[tuple[Turn, _PricedTurn]]]) -> float:
    """Each turn starts once its stage is free and its neighbour's result has arrived."""
    spans = [[plan.chunk_units(chunk) for chunk in stage.chunks] for stage in plan.stages]
    arrives: dict[tuple[bool, int, int], float] = {}  # By direction, micro-batch and unit.
    free_at, done = [0.0] * len(queues), [0] * len(queues)
    while any(position < len(queue) for position, queue in zip(done, queues, strict=True)):
        before = sum(done)
        for index, queue in enumerate(queues):
            while done[index] < len(queue):
                (backward, micro_batch, chunk), priced = queue[done[index]]
                units = spans[index][chunk]
                entry, onward = (units[-1], units[0] - 1) if backward else (units[0], units.stop)
                own = entry in (EMBEDDING, plan.head)
                ready = 0.0 if own else arrives.get((backward, micro_batch, entry))
                if ready is None:
                    break
                free_at[index] = max(free_at[index], ready) + priced.total_s
                arrives[backward, micro_batch, onward] = free_at[index] + priced.send_s
                done[index] += 1
        if sum(done) == before:
            raise RuntimeError("the schedule's stages wait for each other for ever")
    return max(free_at)
