"""Lists the layouts that the pins allow, each recomputing as little as lets it fit."""

import bisect
import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from meshfit.errors import MeshfitError
from meshfit.hardware.cluster import Cluster
from meshfit.model.architecture import Architecture
from meshfit.training import features
from meshfit.training.job import Job, Pins
from meshfit.training.memory import RankMemory, StageMemory
from meshfit.training.plan import Plan, Stage
from meshfit.training.step_time import StagePricer
from meshfit.units import ceil_div, plural


class Candidate(NamedTuple):
    plan: Plan
    tightest: RankMemory

    @property
    def fits(self) -> bool:
        return self.tightest.excess_gib <= 0


@dataclass(frozen=True)
class Space:
    """The plans of one job on one cluster."""

    model: Architecture
    cluster: Cluster
    job: Job
    pins: Pins
    purpose: features.Purpose

    def check(self) -> None:
        """Refuses pins that no layout can meet."""
        pins, model = self.pins, self.model
        features.check_pins(pins, self.purpose)
        if pins.pp and pins.pp > model.layers:
            raise MeshfitError(f"--pp {pins.pp} exceeds the {model.layers} layers. Lower it.")
        if pins.tp and pins.tp > model.fewest_heads:
            raise MeshfitError(f"--tp {pins.tp} exceeds the {model.fewest_heads} heads. Lower it.")
        if isinstance(pins.recompute, int) and pins.recompute > model.layers:
            raise MeshfitError(
                f"--recompute {pins.recompute} exceeds the {model.layers} layers. Use full."
            )
        rows = ceil_div(self.job.global_batch, pins.dp or 1)
        if pins.micro_batch and pins.micro_batch > self.job.global_batch:
            raise MeshfitError(
                f"--micro-batch {pins.micro_batch} exceeds --global-batch "
                f"{self.job.global_batch}. Use {rows} or less."
            )
        if not self.widths():
            flags = " ".join(pins.flags[name] for name in ("dp", "tp", "pp") if name in pins.flags)
            limits = (
                f"with tp dividing the {model.fewest_heads} heads inside a node, and pp at most "
                f"the {model.layers} layers"
                if features.pin_allows("tp", self.purpose)
                else "and meshfit trains with tp and pp of 1"
            )
            raise MeshfitError(
                f"{flags} cannot be met on {plural(self.cluster.size, 'device')}: dp x tp x pp "
                f"must equal {self.cluster.size}, {limits}. Change or drop a pin."
            )

    def widths(self) -> list[tuple[int, int, int]]:
        """Each (dp, tp, pp) that uses every device."""
        size, heads = self.cluster.size, self.model.fewest_heads
        near = max(max(len(g.devices), g.fast_domain) for g in self.cluster.groups)
        if self.pins.dp and self.pins.pp:  # Together they fix tp, as a pin of its own would.
            tps = list(range(1, heads + 1))
        else:
            tps = [tp for tp in range(1, near + 1) if heads % tp == 0]
        return [
            (size // (tp * pp), tp, pp)
            for tp in self._choices("tp", tps)
            for pp in self._choices("pp", range(1, self.model.layers + 1))
            if size % (tp * pp) == 0 and self.pins.dp in (None, size // (tp * pp))
        ]

    def candidates(self) -> Iterator[Candidate]:
        for dp, tp, pp in self.widths():
            levels = range(4 if dp > 1 else 1) if self.pins.zero is None else [self.pins.zero]
            by_speed = self._split_by_speed(dp, tp, pp)
            for zero in levels:
                for micro_batch in self._micro_batches(dp):
                    found = self._fitted(self._plan(by_speed, dp, tp, zero, micro_batch))
                    if not found.fits and pp > 1:
                        found = min(
                            found,
                            self._fitted(self._split_by_memory(found.plan)),
                            key=lambda candidate: candidate.tightest.excess_gib,
                        )
                    yield found
                    if not found.fits:  # A larger micro-batch needs more still.
                        break

    def _choices(self, pin: str, possible: Sequence[int]) -> Sequence[int]:
        if (pinned := getattr(self.pins, pin)) is not None:
            return [pinned]
        return possible if features.pin_allows(pin, self.purpose) else [1]

    def _micro_batches(self, dp: int) -> list[int]:
        """A replica's rows in one micro-batch, in two, in four and so on; smallest first."""
        if self.pins.micro_batch:
            return [self.pins.micro_batch]
        rows = ceil_div(self.job.global_batch, dp)
        return sorted({ceil_div(rows, 2**halvings) for halvings in range(rows.bit_length() + 1)})

    def _plan(self, layers: Sequence[int], dp: int, tp: int, zero: int, micro_batch: int) -> Plan:
        """Stages take consecutive devices, so a tensor group is as close together as can be."""
        edges, width = [0, *itertools.accumulate(layers)], dp * tp
        stages = tuple(
            Stage(
                chunks=(chunk,),
                ranks=tuple(range(index * width, (index + 1) * width)),
                dp=dp,
                tp=tp,
                zero=zero,
            )
            for index, chunk in enumerate(itertools.pairwise(edges))
        )
        return Plan(
            job=self.job,
            micro_batch=micro_batch,
            stages=stages,
            model=self.model,
            cluster=self.cluster,
        )

    def _split_by_speed(self, dp: int, tp: int, pp: int) -> list[int]:
        even = _split(self.model.layers, [0.0] * pp, [1.0] * pp)
        if pp == 1:
            return even
        plan, sample = self._plan(even, dp, tp, 0, 1), self.job.typical_sample
        ends_s, layer_s = [], []
        for index, layers in enumerate(even):
            pricer = StagePricer(plan, index)
            device = min(pricer.kernels, key=lambda name: pricer.kernels[name].flops_per_s)
            blocks = [unit for unit in pricer.works if 0 < unit < plan.head]
            blocks_s = pricer.compute_s(device, sample, blocks)
            ends_s.append(pricer.compute_s(device, sample) - blocks_s)
            layer_s.append(blocks_s / layers)
        return _split(self.model.layers, ends_s, layer_s)

    def _split_by_memory(self, plan: Plan) -> Plan:
        """Moves layers from the stages that overflow to those with room."""
        excess_gib, layer_gib = [], []
        for index, stage in enumerate(plan.stages):
            rank = StageMemory(plan, index).tightest(stage.recomputed_layers)
            memory = rank.memory
            scaling = memory.weights + memory.gradients + memory.optimizer + memory.activations
            layer_gib.append(memory.total_gib * scaling / sum(memory) / stage.layer_count)
            excess_gib.append(rank.excess_gib - layer_gib[-1] * stage.layer_count)
        first = plan.stages[0]
        layers = _split(self.model.layers, excess_gib, layer_gib)
        return self._plan(layers, first.dp, first.tp, first.zero, plan.micro_batch)

    def _fitted(self, plan: Plan) -> Candidate:
        stages = [self._fitted_stage(plan, index) for index in range(len(plan.stages))]
        tightest = max((memory for _, memory in stages), key=lambda memory: memory.excess_gib)
        return Candidate(plan.replace(stages=tuple(stage for stage, _ in stages)), tightest)

    def _fitted_stage(self, plan: Plan, index: int) -> tuple[Stage, RankMemory]:
        stage, memory = plan.stages[index], StageMemory(plan, index)
        layers, pinned = stage.layer_count, self.pins.recompute
        if pinned is not None:
            count = min(pinned, layers) if isinstance(pinned, int) else layers * (pinned == "full")
        elif memory.tightest(0).excess_gib <= 0:
            count = 0
        else:
            count = bisect.bisect_left(
                range(layers), True, key=lambda tried: memory.tightest(tried).excess_gib <= 0
            )
        return stage.model_copy(update={"recomputed_layers": count}), memory.tightest(count)


def _split(layers: int, fixed: Sequence[float], per_layer: Sequence[float]) -> list[int]:
    """Layers for each stage, at least one, so that the largest `fixed + n * per_layer` is least.

    Ties go to later stages, which hold fewer micro-batches.
    """
    counts = [1] * len(fixed)

    def with_one_more(stage: int) -> tuple[float, int]:
        return round(fixed[stage] + (counts[stage] + 1) * per_layer[stage], 12), -stage

    heap = sorted(map(with_one_more, range(len(counts))))
    for _ in range(layers - len(counts)):
        stage = -heap[0][1]
        counts[stage] += 1
        heapq.heapreplace(heap, with_one_more(stage))
    return counts
