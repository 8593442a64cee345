"""The worst moment of a rank of meshfit's own runtime, whose tensors are known one by one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from meshfit.training.price import volumes
from meshfit.training.price.heads import key_heads
from meshfit.training.price.peak import Held, Kinds, Layer, Peak
from meshfit.training.price.replay import kept_matmuls
from meshfit.training.price.setting import Content
from meshfit.training.price.unit_time import QUERY_BLOCK, imbalance
from meshfit.training.price.work import (
    EMBEDDING_KIND,
    FP32_BYTES,
    HEAD_KIND,
    TIED_HEAD_KIND,
    Matmul,
    Work,
)
from meshfit.training.schedule import in_flight
from meshfit.training.transfers import SENDS_IN_FLIGHT

# In the backward pass of a capped tile: its scores, their slope, and their gradient.
_SCORE_COPIES = 3


class _Transit(NamedTuple):
    """The bytes of a unit's state that exist only around its backward pass."""

    weights: float = 0.0
    gradient: float = 0.0
    arriving: float = 0.0  # gloo receives each other rank's term before it adds it.


class OwnPeak(Peak):
    def at(self, index: int, contents: Sequence[Content], kinds: Kinds) -> Held:
        """The most of four moments of a backward turn: at the loss, then on the way down."""
        layout, layers, count = self._layout, self.layers, self._micro_batches
        defers = layout.schedule == "zero-bubble"
        held = in_flight(layout._replace(schedule="1f1b") if defers else layout, index, count)
        kept = turn_kept = turn_deferred = working = 0.0
        lightest = math.inf
        for micro_batches, content in zip(held, contents, strict=True):
            stays, whole = 0.0, any(kind >= 0 and n > redone for kind, n, redone in content)
            for kind, n, redone in content:
                layer = layers[kind]
                stays += (n - redone) * layer.kept + redone * self.input_bytes
                turn_deferred += n * layer.deferred / layout.chunks
                if kind >= 0:  # It is rebuilt in the room of any later layers that kept theirs.
                    rebuilt = 0.0 if whole else layer.kept - self.input_bytes
                    working = max(working, layer.working + rebuilt)
                    lightest = min(lightest, self.input_bytes if redone else layer.kept)
            # A graph holds on to its result.
            stays += self.input_bytes * (content[-1][0] < 0 or (whole and not layout.selective))
            kept, turn_kept = kept + micro_batches * stays, turn_kept + stays / layout.chunks
        after = kept - turn_kept
        if defers:
            # Earlier turns wait for their weights' gradients. Once the forwards are over, each
            # further one takes the place of a turn in flight.
            waiting = min(index, count * layout.chunks - 1)
            instead = waiting - min(waiting, count * layout.chunks - sum(held))
            grown = turn_deferred - turn_kept
            kept += waiting * turn_deferred - instead * min(turn_kept, turn_deferred)
            after = kept + grown
            lowest = max(layers[k].saved - layers[k].deferred for k in kinds if k >= 0)
            unbuilt = max(layers[k].saved - layers[k].kept for k in kinds if k >= 0)
            working = max(working, grown + lowest + layers[max(kinds)].working - unbuilt)
        logits, in_block, at_loss, at_embedding, leaving = self.buffers(kinds)
        if not (defers or logits):  # No gradient leaves until the top block's tensors are gone.
            in_block -= min(leaving, lightest)
        moments = [Held(kept + working, 0.0, in_block), Held(after, 0.0, at_embedding)]
        activations, logits, buffers = max(*moments, Held(kept, logits, at_loss), key=sum)
        return Held(activations, logits, buffers + self._parcels(index))

    def least_buffers(self, kind: int) -> float:
        _, in_block, *_, leaving = self.buffers((kind,))
        return in_block - (self._layout.pp > 1) * min(leaving, self.layers[kind].kept)

    def logits(self, head: Work) -> float:
        (matmul,) = head.matmuls
        return super().logits(head) + self._widened_bytes(matmul)

    def _parcels(self, index: int) -> float:
        """Between stages: what was sent and is not yet waited for, and what is expected."""
        layout = self._layout
        if layout.pp == 1:
            return 0.0
        channels = 2 if layout.chunks > 1 else (index > 0) + (index < layout.pp - 1)
        size = volumes.hidden_bytes(self._setting, self._tokens) / layout.split.tp
        return (channels * SENDS_IN_FLIGHT + 1) * size

    def _layer(self, work: Work) -> Layer:
        setting, split, tokens = self._setting, self._layout.split, self._tokens
        size, crowding = setting.value_bytes, imbalance(setting, split)
        if not work.matmuls:  # The embedding's gradient is a row for each token.
            return Layer(0.0, 0.0, 0.0, self.hidden_bytes or self.input_bytes)
        saved = tokens * (work.saved_bytes + (crowding - 1) * work.routed_bytes)
        if not work.attentions and len(work.matmuls) == 1:  # The head is run in its backward.
            return Layer(0.0, 0.0, saved, 0.0)
        if size != FP32_BYTES and setting.model.norm != "layer":
            saved += self.input_bytes  # The first norm keeps a cast of it.
        # Attention's result, and the log-sum-exp of each query.
        sums = tokens * FP32_BYTES * sum(a.heads for a in work.attentions)
        attended = tokens * size * sum(a.heads * a.v_dim for a in work.attentions)
        if split.cp > 1 and split.cp_kind == "all-to-all" and work.attentions:
            # By head it has other keys, and the result is kept both by head and by token.
            queries, keys = volumes.by_head_bytes(setting, split.cp, work.attentions, tokens)
            saved += queries.taken - queries.given + attended
            saved += keys.taken - volumes.ring_bytes(setting, work.attentions, tokens)
            if any(key_heads(a.heads, a.kv_heads, split.cp).ragged for a in work.attentions):
                saved += queries.taken
            attended *= queries.taken / queries.given
        kept = saved = saved + sums

        def bytes_of(matmul: Matmul, width: float) -> float:
            return tokens * size * width * matmul.uses * (crowding if matmul.routed else 1.0)

        if self._layout.selective:
            kept = self.input_bytes + attended + sums
            for matmul in kept_matmuls(work):
                summed = matmul.role == "summed"
                kept += self.input_bytes if summed else bytes_of(matmul, matmul.outputs)
        # Each matmul's input and the gradient of its result, for a zero-bubble schedule.
        deferred = sum(
            bytes_of(m, m.outputs + (m.role != "beside") * m.inputs)
            for m in work.matmuls
            if m.role != "router"
        )
        # The block's result and its gradient are there throughout. Attention's turn comes once
        # the feed-forward's tensors, which are twice as many as its gradients, are gone.
        inner = tokens * work.working_bytes * (crowding if work.routed else 1.0)
        working = max(inner, self._capped_scores(work) - 2 * inner)
        working += 2 * self.input_bytes + self.hidden_bytes
        return Layer(saved, kept, working + saved - kept, deferred)

    def _capped_scores(self, work: Work) -> float:
        """Of one tile: a block of queries in each document, and the keys that they see."""
        split, longest = self._layout.split, self._setting.job.longest
        length = longest / split.cp if split.cp_kind == "ring" else longest
        scores = (
            a.heads * min(QUERY_BLOCK, length) * min(1, (a.window or length) / length)
            for a in work.attentions
            if a.soft_cap
        )
        return _SCORE_COPIES * FP32_BYTES * self._tokens * max(scores, default=0)

    def _buffers_by_moment(self, kinds: Kinds) -> tuple[float, ...]:
        """In a block's backward pass, at the loss, in the embedding's, and the part that leaves.

        While a unit computes, the weights of the one below it arrive, and the gradient of the one
        above it leaves. A tied embedding stays throughout.
        """
        blocks = [self._works[kind] for kind in kinds if kind >= 0]
        block = max(map(self._transit, blocks), key=sum)
        table, head = (
            self._transit(self._works[kind]) if kind in kinds else _Transit()
            for kind in (EMBEDDING_KIND, HEAD_KIND)
        )
        tied = (TIED_HEAD_KIND in kinds) * (table.weights + table.gradient)
        leaving = max(each.gradient + each.arriving for each in (block, head))
        in_block = tied + 2 * block.weights + block.gradient + leaving
        in_block += max(self._product_bytes(m) for work in blocks for m in work.matmuls)
        at_loss = tied + head.weights + head.gradient + block.weights
        if last := next((kind for kind in (HEAD_KIND, TIED_HEAD_KIND) if kind in kinds), None):
            # The final norm's tensors, the labelled rows, and their gradient.
            rows = volumes.hidden_bytes(self._setting, self._tokens)
            at_loss += self.layers[last].working + 2 * rows
        below = table.weights + block.gradient + block.arriving
        return in_block, at_loss, table.gradient + max(below, table.arriving), leaving

    def _transit(self, work: Work) -> _Transit:
        """State that one rank has to itself keeps its gradient, and is gathered only to be cast."""
        setting, layout, level = self._setting, self._layout, self._level
        weights = gradient = arriving = 0.0
        parts = (work.parameters, layout.shards), (work.expert_parameters, layout.expert_shards)
        for parameters, shards in parts:
            if level == 3 and (shards > 1 or setting.value_bytes != FP32_BYTES):
                weights += parameters * setting.value_bytes
            gradient += parameters * FP32_BYTES * (level >= 2 and shards > 1)
            arriving += parameters * FP32_BYTES * (1 - 1 / shards) * setting.cluster.on_cpu
        return _Transit(weights, gradient, arriving)

    def _product_bytes(self, matmul: Matmul) -> float:
        """A weight's gradient is added in place in fp32. In a narrower format it is made first."""
        size = self._setting.value_bytes
        made = matmul.copies * matmul.inputs * matmul.outputs * size * (size != FP32_BYTES)
        return made + self._widened_bytes(matmul)

    def _widened_bytes(self, matmul: Matmul) -> float:
        """A CPU casts that gradient to fp32 before it adds it."""
        widens = self._setting.cluster.on_cpu and self._setting.value_bytes != FP32_BYTES
        return widens * matmul.copies * matmul.inputs * matmul.outputs * FP32_BYTES
