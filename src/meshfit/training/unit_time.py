"""The time of one micro-batch in one unit, on one device."""

from collections import Counter
from typing import NamedTuple

from meshfit.cost.kernels import Kernels
from meshfit.model.architecture import Attention
from meshfit.training.job import Sample
from meshfit.training.work import (
    FP32_BYTES,
    Matmul,
    Work,
    attended_pairs,
    is_blocked,
    loss_chunk_tokens,
)
from meshfit.units import ceil_div

# A backward pass against its forward. Fused attention computes its scores a second time.
_BACKWARD_MATMULS = 2.0
_BACKWARD_ATTENTION = 2.5
_BACKWARD_TRAFFIC = 2.0
# Fused attention skips masked keys a tile at a time, so it computes half a tile too many.
_ATTENTION_TILE = 128
# Reads and writes of one score under a soft cap, and of one logit in the loss and its gradient.
_SCORE_PASSES = 14
_LOGIT_PASSES = 8
_LOSS_OPERATORS = 16
# An update takes the gradient's norm, reads and writes four values, and clears the gradient.
UPDATE_PASSES = 10
# A sum in place is two reads and a write.
ADD_PASSES = 3


class Times(NamedTuple):
    """Seconds by cause."""

    arithmetic: float = 0.0  # Matmuls and attention.
    memory: float = 0.0  # Element-wise operators, and adding up gradients.
    launch: float = 0.0
    recompute: float = 0.0
    tensor: float = 0.0  # Transfers that compute does not hide, by the axis that causes them.
    data: float = 0.0
    pipeline: float = 0.0  # Waiting for another stage.
    update: float = 0.0

    def plus(self, other: "Times", times: float = 1.0) -> "Times":
        return Times(*(mine + times * theirs for mine, theirs in zip(self, other, strict=True)))


class Passes(NamedTuple):
    forward: Times
    backward: Times


def block_passes(kernels: Kernels, work: Work, load: Sample) -> Passes:
    tokens = load.tokens
    if not tokens:
        return Passes(Times(), Times())
    matmul_s = sum(_matmul_s(kernels, matmul, tokens) for matmul in work.matmuls)
    attention_s = attention_backward_s = 0.0
    for attention in work.attentions:
        for length, count in Counter(load.documents).items():
            once_s = count * _attention_s(kernels, attention, length)
            attention_s += once_s
            attention_backward_s += once_s * (_BACKWARD_ATTENTION + is_blocked(attention, length))
    traffic_s = kernels.activation_s(work.moved_bytes * tokens)
    # The embedding's gradient is sparse, so only a unit with matmuls adds a whole one.
    added = work.parameters if work.matmuls else 0
    adding_s = kernels.memory_s(added * (kernels.value_bytes + 2 * FP32_BYTES))
    # Documents of one length share an attention call.
    operators = work.operators + 6 * len(work.attentions) * (len(set(load.documents)) - 1)
    return Passes(
        _with_host(kernels, operators, matmul_s + attention_s, traffic_s),
        _with_host(
            kernels,
            2 * operators,
            _BACKWARD_MATMULS * matmul_s + attention_backward_s,
            _BACKWARD_TRAFFIC * traffic_s + adding_s,
        ),
    )


def head_passes(kernels: Kernels, work: Work, load: Sample) -> Passes:
    """The loss and its gradients are computed together, in the backward operation."""
    (matmul,) = work.matmuls
    chunks = ceil_div(load.labelled, loss_chunk_tokens(kernels.profile, matmul.outputs))
    if not chunks:
        return Passes(Times(), Times())
    matmul_s = (1 + _BACKWARD_MATMULS) * chunks * _matmul_s(kernels, matmul, load.labelled / chunks)
    moved_bytes = load.labelled * (
        _LOGIT_PASSES * FP32_BYTES * matmul.outputs + (1 + _BACKWARD_TRAFFIC) * work.moved_bytes
    )
    if kernels.value_bytes != FP32_BYTES:  # In fp32, the matmul adds its own result in place.
        weight_bytes = matmul.inputs * matmul.outputs * (kernels.value_bytes + 2 * FP32_BYTES)
        moved_bytes += chunks * weight_bytes
    operators = 3 * work.operators + chunks * _LOSS_OPERATORS
    return Passes(Times(), _with_host(kernels, operators, matmul_s, kernels.memory_s(moved_bytes)))


def update_s(kernels: Kernels, owned: float) -> float:
    cast_bytes = 0 if kernels.value_bytes == FP32_BYTES else FP32_BYTES + kernels.value_bytes
    return kernels.memory_s(owned * (UPDATE_PASSES * FP32_BYTES + cast_bytes))


def useful_flops(work: Work, load: Sample, tokens: int) -> float:
    """Forward and backward, with masked attention pairs and recomputation left out."""
    matmuls = sum(2 * tokens * m.uses * m.inputs * m.outputs for m in work.matmuls)
    attention = sum(
        4 * attended_pairs(attention, length) * attention.heads * attention.head_dim
        for attention in work.attentions
        for length in load.documents
    )
    return 3 * (matmuls + attention)


def _matmul_s(kernels: Kernels, matmul: Matmul, tokens: float) -> float:
    used = min(matmul.copies, tokens * matmul.uses)
    return used * kernels.matmul_s(tokens * matmul.uses / used, matmul.inputs, matmul.outputs)


def _attention_s(kernels: Kernels, attention: Attention, length: int) -> float:
    pairs = min(attended_pairs(attention, length) + length * _ATTENTION_TILE / 2, length**2)
    scores = pairs * attention.heads
    unfused_s = kernels.memory_s(scores * _SCORE_PASSES * FP32_BYTES) if attention.soft_cap else 0
    return kernels.attention_s(4 * scores * attention.head_dim) + unfused_s


def _with_host(kernels: Kernels, operators: int, arithmetic_s: float, memory_s: float) -> Times:
    return Times(arithmetic_s, memory_s, kernels.host_s(operators, arithmetic_s + memory_s))
