"""Works out the memory of one of a stage's ranks at its peak."""

import math
from functools import cached_property
from typing import NamedTuple

from meshfit.training.layout import Layout
from meshfit.training.plan import Chunk, Plan
from meshfit.training.price.memory import Memory, RankMemory, Room
from meshfit.training.price.setting import Setting
from meshfit.training.price.unit_time import QUERY_BLOCK, imbalance, loss_chunk_tokens
from meshfit.training.price.work import (
    EMBEDDING_KIND,
    FP32_BYTES,
    HEAD_KIND,
    TIED_HEAD_KIND,
    Work,
    residual_bytes,
)
from meshfit.training.schedule import in_flight
from meshfit.units import GIB, ceil_div


class _Fixed(NamedTuple):
    """What does not depend on the micro-batches in flight, or on recomputation."""

    memory: Memory  # Its buffers are those of a block's backward.
    largest: float  # A token's bytes in the block that keeps the most.
    update_bytes: float
    head_buffers: float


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
        self._micro_batches = ceil_div(rows, layout.micro_batch)
        self._rows = min(layout.micro_batch, rows)
        self._tokens = self._rows * job.longest / split.cp
        # In fp32 the first norm keeps a unit's input itself. A recomputed layer keeps only that.
        self._input_bytes = residual_bytes(setting.model, split, setting.value_bytes)
        self._kept = [self._kept_bytes(work) for work in self._works]
        self._fixed: dict[object, _Fixed] = {}

    def at(self, index: int, chunks: tuple[Chunk, ...], recomputed: int) -> RankMemory:
        """Stage `index`, with those layers."""
        contents = self._setting.contents(chunks, recomputed)
        held = in_flight(self._layout, index, self._micro_batches)
        kept, whole = 0.0, False
        counts: dict[int, int] = {}
        for micro_batches, content in zip(held, contents, strict=True):
            for kind, count, redone in content:
                kept += micro_batches * (
                    (count - redone) * self._kept[kind][1] + redone * self._input_bytes
                )
                whole |= kind >= 0 and count > redone
                counts[kind] = counts.get(kind, 0) + count
        key = tuple(counts.items())
        if key not in self._fixed:
            self._fixed[key] = self._without_activations(counts)
        fixed, largest, update_bytes, head_buffers = self._fixed[key]
        # The layer whose backward is running needs about half its saved bytes again, for their
        # gradients. A recomputed one is rebuilt too, in the room of any later layers that kept
        # theirs.
        rebuilt = self._layout.selective or not whole
        working = fixed.activations + self._tokens * largest * (0.5 + rebuilt)
        logits = fixed.logits * (held[-1] if self._layout.schedule == "gpipe" else 1)
        # The peak comes at the loss, or in a block's backward once those logits are gone.
        activations, buffers = self._tokens * kept, head_buffers
        if not logits or fixed.logits + head_buffers < working + fixed.buffers:
            activations, logits, buffers = (
                activations + working,
                logits - fixed.logits,
                fixed.buffers,
            )
        # The update's temporaries take the activations' room.
        buffers = max(buffers, update_bytes - activations - logits)
        slack = self._constants.allocator_slack * (activations + logits + buffers)
        slack += self._constants.state_slack * sum(fixed[:3]) + fixed.slack
        memory = Memory._make((*fixed[:3], activations, logits, buffers, slack, fixed.context))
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
        buffers = min(self._buffers({kind: 1})[0] for kind in blocks)
        working = self._tokens * min(self._kept[kind][0] for kind in blocks)
        working *= 0.5 + self._layout.selective
        head = HEAD_KIND if self._layout.pp > 1 else content[-1][0]
        logits = max(0.0, self._logits(self._works[head]) - working - buffers)
        taken = (
            self._context_bytes
            + churned * (buffers + working)
            + constants.stuck_share * self._stream_bytes
        )
        return Room(
            spare=self._allowed_gib * GIB - taken,
            state=lasting * sum(self._state(blocks)[:3]) / layers,
            kept=churned
            * self._tokens
            * sum(n * self._kept[k][1] for k, n in blocks.items())
            / layers,
            input=churned * self._tokens * self._input_bytes,
            embedding=lasting * sum(self._state({EMBEDDING_KIND: 1})[:3]),
            head=lasting * sum(self._state({head: 1})[:3]) + churned * logits,
            buffers=churned * buffers,
        )

    @property
    def _context_bytes(self) -> float:
        layout, constants = self._layout, self._constants
        axes = sum(width > 1 for width in (layout.copies, layout.pp, *layout.split[:4]))
        return (constants.context_gib + axes * constants.communicator_gib) * GIB

    @property
    def _hidden_bytes(self) -> float:
        """A micro-batch's whole hidden state, where tensor ranks exchange it."""
        size = self._tokens * self._setting.model.hidden * self._setting.value_bytes
        return size * (self._layout.split.tp > 1)

    @property
    def _stream_bytes(self) -> float:
        return self._constants.stream_slack * self._hidden_bytes

    def _kept_bytes(self, work: Work) -> tuple[float, float]:
        """A token's bytes in a unit: all that its backward needs, and what stays of that."""
        setting, split, size = self._setting, self._layout.split, self._setting.value_bytes
        saved = work.saved_bytes * (imbalance(setting, split) if work.routed else 1.0)
        if setting.engine.kernels == "transformers" and size != FP32_BYTES:
            saved += self._input_bytes  # The first norm keeps a cast of it.
        scores = 0.0
        if "unfused-attention" in setting.options:  # The softmax, and dropout's mask and result.
            each = size + setting.engine.dropout * (1 + size)
            scores = each * setting.job.longest * sum(a.heads for a in work.attentions)
        if not (self._layout.selective and work.matmuls):
            return saved + scores, saved + scores
        if setting.engine.selective == "attention":
            return saved + scores, saved
        outputs = sum(
            m.uses * m.outputs
            for m in work.matmuls[::2]
            if m.outputs != setting.model.hidden or m.inputs == m.outputs
        )
        outputs += sum(a.heads * a.v_dim for a in work.attentions)
        return saved + scores, min(saved, outputs * size + 2 * self._input_bytes)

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

    def _without_activations(self, counts: dict[int, int]) -> _Fixed:
        weights, gradients, optimizer, update_bytes = self._state(counts)
        head = next((kind for kind in (HEAD_KIND, TIED_HEAD_KIND) if kind in counts), None)
        buffers, head_buffers = self._buffers(counts)
        memory = Memory(
            weights,
            gradients,
            optimizer,
            activations=self._capped_scores(counts),
            logits=self._logits(self._works[head]) if head else 0.0,
            buffers=buffers,
            slack=self._stream_bytes,
            context=self._context_bytes,
        )
        largest = max(self._kept[kind][0] for kind in counts if kind >= 0)
        return _Fixed(memory, largest, update_bytes, head_buffers)

    def _capped_scores(self, counts: dict[int, int]) -> float:
        """One block of queries has scores, their cap and softmax, and their gradients."""
        if self._setting.engine.kernels != "transformers":
            return 0.0
        heads = [a.heads for kind in counts for a in self._works[kind].attentions if a.soft_cap]
        length = self._setting.job.longest
        return 6 * FP32_BYTES * max(heads, default=0) * min(QUERY_BLOCK, length) * self._tokens

    def _logits(self, head: Work) -> float:
        setting, size, vocab = self._setting, self._setting.value_bytes, head.matmuls[0].outputs
        if not setting.engine.chunks_loss:
            fused = "fused-loss" in setting.options
            each = self._constants.fused_logit_bytes if fused else self._constants.logit_bytes
            return self._tokens * vocab * each
        chunk = min(self._tokens, loss_chunk_tokens(setting, vocab))
        fp32_bytes = chunk * vocab * FP32_BYTES * (1 + setting.model.capped_logits)
        if size == FP32_BYTES:
            return fp32_bytes
        # The logits exist in both precisions, and the weight's gradient before it is added in fp32.
        return fp32_bytes + (chunk + setting.model.hidden) * vocab * size

    def _buffers(self, counts: dict[int, int]) -> tuple[float, float]:
        """In a block's backward pass, and at the loss."""
        setting, layout, size = self._setting, self._layout, self._setting.value_bytes
        # Experts that only one rank computes with are never gathered.
        moves = layout.expert_shards > 1
        sizes = {
            k: self._works[k].parameters + moves * self._works[k].expert_parameters for k in counts
        }
        blocks = [self._works[kind] for kind in counts if kind >= 0]
        # Autograd hands a block's gradients over whole, before they are added to the step's.
        eager = setting.engine.kernels != "fused"
        handed = size * max(work.parameters + eager * work.expert_parameters for work in blocks)
        always = 2 * self._hidden_bytes  # A gathered input, and an output before its sum.
        # One unit computes while its neighbour is on the wire. A tied embedding stays throughout.
        resident = sizes.pop(EMBEDDING_KIND) if TIED_HEAD_KIND in counts else 0
        block = max(sizes[kind] for kind in counts if kind >= 0)
        live, head = resident + block + max(sizes.values()), resident + sizes.get(HEAD_KIND, 0)
        if self._level and setting.cluster.on_cpu:  # gloo receives the others' slices whole.
            always += max(resident, *sizes.values()) * FP32_BYTES * (1 - 1 / layout.shards)
        gradient, gathered = setting.gradient_bytes * (self._level >= 2), size * (self._level == 3)
        # A chunked loss adds up the head's gradient as it goes. Other engines gather the
        # embedding together with the head.
        if setting.engine.chunks_loss:
            at_loss = head * gradient + (head + block) * gathered
        else:
            at_loss = (head + block + sizes.get(EMBEDDING_KIND, 0)) * gathered
        return always + handed + live * (gradient + gathered), always + at_loss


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
