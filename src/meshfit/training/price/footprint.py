"""Works out the memory of one of a stage's ranks at its peak."""

import math
from functools import cached_property

from meshfit.training.layout import Layout
from meshfit.training.plan import Chunk, Plan
from meshfit.training.price.memory import Memory, RankMemory, Room
from meshfit.training.price.own_peak import OwnPeak
from meshfit.training.price.peak import Peak
from meshfit.training.price.setting import Setting
from meshfit.training.price.work import EMBEDDING_KIND, FP32_BYTES, HEAD_KIND
from meshfit.units import GIB, ceil_div


class Footprint:
    """The memory of a layout's stages on one kind of device, whichever layers they hold."""

    def __init__(
        self,
        setting: Setting,
        layout: Layout,
        device_id: str,
        state_share: float | None = None,
        rows: int | None = None,
    ) -> None:
        """`state_share` and `rows` are this replica's, where replicas differ."""
        job, split = setting.job, layout.split
        self._setting, self._layout, self._level = setting, layout, setting.level(layout)
        self._device, self._constants = (
            setting.device(device_id),
            setting.kernels(device_id).constants,
        )
        self._usable_gib = self._device.memory_gib * self._constants.usable_share
        self._allowed_gib = self._usable_gib * (1 - setting.memory_margin)
        self._works = setting.works(split)
        self._shares = (1 / layout.shards, 1 / layout.expert_shards)
        if state_share is not None and self._level:
            self._shares = (state_share, state_share)
        rows = ceil_div(job.global_batch, layout.dp) if rows is None else rows
        counts = min(layout.micro_batch, rows), ceil_div(rows, layout.micro_batch)
        kind = OwnPeak if setting.engine.own_runtime else Peak
        self._peak = kind(setting, layout, device_id, *counts)
        self._stream_bytes = self._constants.stream_slack * self._peak.hidden_bytes
        self._states: dict[object, tuple[float, float, float, float]] = {}

    def at(self, index: int, chunks: tuple[Chunk, ...], recomputed: int) -> RankMemory:
        """Stage `index`, with those layers."""
        contents = self._setting.contents(chunks, recomputed)
        counts: dict[int, int] = {}
        for content in contents:
            for kind, count, _ in content:
                counts[kind] = counts.get(kind, 0) + count
        key = tuple(counts.items())
        if key not in self._states:
            self._states[key] = self._state(counts)
        *state, update_bytes = self._states[key]
        activations, logits, buffers = self._peak.at(index, contents, tuple(counts))
        # The update's temporaries take the activations' room.
        buffers = max(buffers, update_bytes - activations - logits)
        slack = self._constants.allocator_slack * (activations + logits + buffers)
        slack += self._constants.state_slack * sum(state) + self._stream_bytes
        memory = Memory._make((*state, activations, logits, buffers, slack, self._context_bytes))
        # A full device makes the allocator give back what it can.
        loose = slack * (1 - self._constants.stuck_share)
        needed_gib, over = (sum(memory) - loose) / GIB, sum(memory) - self._usable_gib * GIB
        if over > 0:
            memory = memory._replace(slack=slack - min(over, loose))
        return RankMemory(memory, self._device, self._usable_gib, needed_gib, self._allowed_gib)

    @cached_property
    def room(self) -> Room:
        """Errs on the roomy side."""
        constants, layers = self._constants, self._setting.model.layers
        (content,) = self._setting.contents(((0, layers),))
        blocks = {kind: count for kind, count, _ in content[1:-1]}
        churned = 1 + constants.allocator_slack * constants.stuck_share
        lasting = 1 + constants.state_slack * constants.stuck_share
        peak = self._peak
        buffers = min(map(peak.least_buffers, blocks))
        working = min(peak.layers[kind].working for kind in blocks)
        head = HEAD_KIND if self._layout.pp > 1 else content[-1][0]
        logits = max(0.0, peak.logits(self._works[head]) - working - buffers)
        taken = (
            self._context_bytes
            + churned * (buffers + working)
            + constants.stuck_share * self._stream_bytes
        )
        kept = churned * sum(n * peak.layers[k].kept for k, n in blocks.items()) / layers
        return Room(
            spare=self._allowed_gib * GIB - taken,
            state=lasting * sum(self._state(blocks)[:3]) / layers,
            kept=kept,
            input=churned * peak.input_bytes,
            deferred=churned * sum(n * peak.layers[k].deferred for k, n in blocks.items()) / layers,
            saving=max(kept - churned * peak.input_bytes, 1.0),
            embedding=lasting * sum(self._state({EMBEDDING_KIND: 1})[:3]),
            head=lasting * sum(self._state({head: 1})[:3]) + churned * logits,
            buffers=churned * buffers,
        )

    @cached_property
    def _context_bytes(self) -> float:
        layout, constants = self._layout, self._constants
        sizes = [layout.copies, layout.pp, *layout.split[:4]]
        if self._setting.engine.own_runtime:  # The groups of `runtime/parallel/mesh.py`.
            model, split, shards = self._setting.model, layout.split, layout.shards
            sizes = [layout.pp * layout.stage_size, shards, layout.copies // shards, *split[:4]]
            sizes += [layout.pp] * (4 if layout.pp > 2 or layout.chunks > 1 else 2)
            if model.fewest_experts:
                shards = layout.expert_shards
                sizes += [split.ep * split.expert_tp, shards, layout.expert_copies // shards]
        groups = sum(size > 1 for size in sizes)
        return (constants.context_gib + groups * constants.communicator_gib) * GIB

    def _state(self, counts: dict[int, int]) -> tuple[float, float, float, float]:
        """Weights, gradients, the optimizer's state, and the update's temporaries."""
        setting, level, size = self._setting, self._level, self._setting.value_bytes
        dense = sum(count * self._works[kind].parameters for kind, count in counts.items())
        experts = sum(count * self._works[kind].expert_parameters for kind, count in counts.items())
        whole, owned = dense + experts, dense * self._shares[0] + experts * self._shares[1]
        wide = size if "pure-bf16" in setting.options else FP32_BYTES
        if level == 3:
            return owned * wide, owned * wide, owned * 2 * wide, 0.0
        gradient_bytes = setting.gradient_bytes
        if setting.engine.keeps_narrow_gradients and gradient_bytes > size:
            gradient_bytes += size
        return (
            whole * size,
            (owned if level == 2 else whole) * gradient_bytes,
            owned * wide * (2 + (wide > size)),
            owned * wide * (wide > setting.gradient_bytes),
        )


def stage_memory(plan: Plan, setting: Setting, index: int) -> RankMemory:
    """The rank of that stage with the least room."""
    stage, job = plan.stages[index], plan.job
    kinds: set[tuple[str, float | None, int | None]] = set()
    if stage.batch_shares is None and stage.state_shares is None:
        kinds = {(device.id, None, None) for device in setting.topology.devices(stage.ranks)}
    else:
        shares = zip(stage.replicas, stage.state_fractions, stage.batch_fractions, strict=True)
        for ranks, state, batch in shares:
            rows = math.ceil(round(job.global_batch * batch, 9))
            kinds |= {(d.id, state / stage.cp, rows) for d in setting.topology.devices(ranks)}
    footprints = (setting.kept(Footprint, plan.layout(stage), *kind) for kind in sorted(kinds))
    ranks_memory = (found.at(index, stage.chunks, stage.recomputed_layers) for found in footprints)
    return max(ranks_memory, key=lambda rank: rank.excess_gib)
