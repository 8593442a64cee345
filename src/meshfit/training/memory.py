"""The memory of a stage's fullest rank at its peak."""

import itertools
import math
from typing import NamedTuple

from meshfit.cost.kernels import VALUE_BYTES
from meshfit.cost.profile import Profile, profile_for
from meshfit.hardware.device import Device
from meshfit.training.plan import EMBEDDING, Plan, Stage
from meshfit.training.schedule import in_flight
from meshfit.training.work import (
    FP32_BYTES,
    QUERY_BLOCK,
    Work,
    loss_chunk_tokens,
    stage_work,
)
from meshfit.units import GIB, ceil_div

_MOMENT_BYTES = 2 * FP32_BYTES


class Memory(NamedTuple):
    """Bytes by kind."""

    weights: float
    gradients: float
    optimizer: float  # Adam's moments, and fp32 master weights that are not the weights.
    activations: float
    logits: float
    buffers: float  # Gathered weights, and gradients on their way to their owners.
    overhead: float  # The process itself, and the allocator's gaps.

    @property
    def total_gib(self) -> float:
        return sum(self) / GIB


class RankMemory(NamedTuple):
    memory: Memory
    device: Device

    @property
    def usable_gib(self) -> float:
        return self.device.memory_gib * profile_for(self.device).usable_memory_share

    @property
    def shortfall(self) -> str:
        return (
            f"{self.memory.total_gib:,.2f} GiB on each {self.device.id}, where "
            f"{self.usable_gib:,.2f} of {self.device.memory_gib:,.2f} can be used: "
            f"{self.excess_gib:,.2f} GiB too much"
        )

    @property
    def excess_gib(self) -> float:
        """How far over its device the rank is; 0 or less when it fits."""
        return self.memory.total_gib - self.usable_gib


class StageMemory:
    """A stage's memory for any number of recomputed layers, which the search has to choose."""

    def __init__(self, plan: Plan, index: int) -> None:
        stage = plan.stages[index]
        value_bytes = VALUE_BYTES[plan.job.precision]
        works = stage_work(plan, stage, value_bytes)
        slots, width = plan.cluster.slots, stage.cp * stage.tp
        shares = list(zip(stage.state_fractions, stage.batch_fractions, strict=True))
        kinds = {
            (slots[rank].device.id, shares[position // width]): slots[rank].device
            for position, rank in enumerate(stage.ranks)
        }
        self._ranks = [_rank(plan, index, works, d, *shares) for (_, shares), d in kinds.items()]

        # A token's bytes. In fp32 the first norm keeps a unit's input itself, and otherwise a
        # cast of it. A recomputed layer keeps only its input.
        input_bytes = plan.model.hidden * value_bytes / stage.tp
        beside = 0 if value_bytes == FP32_BYTES else input_bytes
        layers = [work for unit, work in works.items() if EMBEDDING < unit < plan.head]
        savings = (input_bytes - beside - work.saved_bytes for work in layers)
        everything = sum(work.saved_bytes + beside for work in works.values())
        self._kept = list(itertools.accumulate(savings, initial=everything))
        self._largest = max(work.saved_bytes for work in layers)

    def tightest(self, recomputed: int) -> RankMemory:
        """The rank with the least room."""
        found = (self._with_activations(rank, recomputed) for rank in self._ranks)
        return max(found, key=lambda rank: rank.excess_gib)

    def _with_activations(self, rank: "_Rank", recomputed: int) -> RankMemory:
        # The layer whose backward is running needs about half its saved bytes again, for their
        # gradients. A recomputed one is rebuilt too, in the room of any later layers that kept
        # theirs.
        rebuilt = recomputed == len(self._kept) - 1
        per_token = rank.held * self._kept[recomputed] + self._largest * (0.5 + rebuilt)
        memory, profile = rank.fixed, profile_for(rank.device)
        activations = memory.activations + rank.tokens * per_token
        churned = activations + memory.logits + memory.buffers
        overhead = profile.context_gib * GIB + profile.allocator_slack * churned
        return RankMemory(memory._replace(activations=activations, overhead=overhead), rank.device)


class _Rank(NamedTuple):
    device: Device
    fixed: Memory  # What recomputation does not change.
    tokens: int  # In one micro-batch.
    held: int  # Micro-batches in flight.


def _rank(
    plan: Plan,
    index: int,
    works: dict[int, Work],
    device: Device,
    state_share: float,
    batch_share: float,
) -> _Rank:
    stage, value_bytes = plan.stages[index], VALUE_BYTES[plan.job.precision]
    parameters, level = sum(work.parameters for work in works.values()), stage.sharding
    owned = parameters * (state_share if level else 1.0)
    has_master = value_bytes != FP32_BYTES and level < 3
    rows = math.ceil(round(plan.job.global_batch * batch_share, 9))
    tokens = min(plan.micro_batch, rows) * plan.job.longest
    fixed = Memory(
        weights=owned * FP32_BYTES if level == 3 else parameters * value_bytes,
        gradients=(owned if level >= 2 else parameters) * FP32_BYTES,
        optimizer=owned * (_MOMENT_BYTES + has_master * FP32_BYTES),
        activations=_scores(works, plan.job.longest) * min(plan.micro_batch, rows),
        logits=_logits(plan, stage, profile_for(device), tokens) if plan.head in works else 0,
        buffers=_buffers(plan, stage, works, value_bytes),
        overhead=0,
    )
    return _Rank(device, fixed, tokens, in_flight(plan, index, ceil_div(rows, plan.micro_batch)))


def _scores(works: dict[int, Work], length: int) -> float:
    """Under a soft cap, one block of queries has scores, their cap and softmax, and gradients."""
    heads = [a.heads for work in works.values() for a in work.attentions if a.soft_cap]
    return 6 * FP32_BYTES * max(heads, default=0) * min(QUERY_BLOCK, length) * length


def _logits(plan: Plan, stage: Stage, profile: Profile, tokens: int) -> float:
    value_bytes, vocab = VALUE_BYTES[plan.job.precision], ceil_div(plan.model.vocab, stage.tp)
    chunk = min(tokens, loss_chunk_tokens(profile, vocab))
    fp32_bytes = chunk * vocab * FP32_BYTES * (1 + plan.model.capped_logits)
    if value_bytes == FP32_BYTES:
        return fp32_bytes
    # The logits exist in both precisions, and the weight's gradient before it is added in fp32.
    return fp32_bytes + (chunk + plan.model.hidden) * vocab * value_bytes


def _buffers(plan: Plan, stage: Stage, works: dict[int, Work], value_bytes: int) -> float:
    sizes = {unit: work.parameters for unit, work in works.items()}
    # Autograd hands a block's gradients over whole, before they are added to the store's.
    buffers = (
        max(size for unit, size in sizes.items() if EMBEDDING < unit < plan.head) * value_bytes
    )
    # One unit computes while its neighbour is on the wire. A tied embedding stays throughout.
    resident = sizes.pop(EMBEDDING) if plan.shares_embedding(stage) else 0
    live = resident + max(map(sum, itertools.pairwise([0, *sizes.values()])))
    if stage.sharding and plan.cluster.on_cpu:  # gloo receives the other replicas' slices whole.
        buffers += max(resident, *sizes.values()) * FP32_BYTES * (stage.dp - 1) // stage.dp
    if stage.sharding >= 2:
        buffers += live * FP32_BYTES
    if stage.sharding == 3:
        buffers += live * value_bytes
    return buffers
