"""What one rank does for one unit: its matmuls, its traffic, and the tensors that it keeps.

The counts follow transformers' own modules, run eagerly. Under tensor parallelism the heads,
the widths and the vocabulary are split, and the norms and residuals are split by token.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

from meshfit.cost.profile import Profile
from meshfit.model.architecture import Architecture, Attention, Experts, FeedForward, Sublayer
from meshfit.training.plan import Plan, Stage
from meshfit.units import MIB, ceil_div

FP32_BYTES = 4
# Attention with a window or a soft cap goes through its queries in blocks of this many.
QUERY_BLOCK = 512


@dataclass(frozen=True)
class Matmul:
    inputs: int
    outputs: int
    # Experts: the weight has `copies`, and each token goes through `uses` of them.
    copies: int = 1
    uses: int = 1


@dataclass(frozen=True)
class Work:
    """A forward pass. Bytes are for one token of the micro-batch."""

    parameters: int = 0
    matmuls: tuple[Matmul, ...] = ()
    attentions: tuple[Attention, ...] = ()  # With this rank's heads.
    moved_bytes: float = 0.0  # Read and written by element-wise operators.
    saved_bytes: float = 0.0  # Kept for the backward pass.
    operators: int = 0
    # Gathers and scatters of the hidden states among the tensor ranks.
    exchanges: int = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(**{name: value + getattr(other, name) for name, value in vars(self).items()})


def stage_work(plan: Plan, stage: Stage, value_bytes: int) -> dict[int, Work]:
    """The work of each of the stage's units."""
    works = unit_works(plan.model, stage.tp, value_bytes, plan.shares_embedding(stage))
    return {unit: works[unit] for unit in plan.units(stage)}


@lru_cache(maxsize=64)
def unit_works(model: Architecture, tp: int, value_bytes: int, tied: bool) -> list[Work]:
    split = _Split(model, tp, value_bytes)
    kinds = [sum(map(split.sublayer, block.sublayers), Work()) for block in model.kinds]
    return [split.embedding(), *(kinds[kind] for kind in model.pattern), split.head(tied)]


def loss_chunk_tokens(profile: Profile, vocab: int) -> int:
    """How many labelled tokens have their logits in memory at once."""
    return max(1, int(profile.loss_chunk_mib * MIB) // (FP32_BYTES * vocab))


def is_blocked(attention: Attention, length: int) -> bool:
    """Whether a document needs more than the fused causal kernel offers."""
    return attention.soft_cap or length > (attention.window or length)


def attended_pairs(attention: Attention, length: int) -> float:
    """The (query, key) pairs of one document that the mask lets through."""
    reach = min(length, attention.window or length)
    return reach * (reach + 1) / 2 + (length - reach) * reach


@dataclass(frozen=True)
class _Split:
    model: Architecture
    tp: int
    value_bytes: int

    @property
    def _residual_bytes(self) -> float:
        return self.model.hidden * self.value_bytes / self.tp

    def embedding(self) -> Work:
        rows = ceil_div(self.model.vocab, self.tp)
        rows += self.model.learned_positions * self.model.context
        return Work(
            parameters=rows * self.model.hidden,
            moved_bytes=4 * self.model.hidden * self.value_bytes,
            operators=20,
            exchanges=1,
        )

    def head(self, tied: bool) -> Work:
        """The logits are not counted here: they exist for labelled tokens, a chunk at a time."""
        vocab = ceil_div(self.model.vocab, self.tp)
        weights = Work(
            parameters=0 if tied else vocab * self.model.hidden,
            matmuls=(Matmul(self.model.hidden, vocab),),
            exchanges=1,
        )
        return weights + self._block_norm()

    def sublayer(self, sub: Sublayer) -> Work:
        if isinstance(sub, Attention):
            inner = self._attention(sub)
        elif isinstance(sub, FeedForward):
            inner = self._feed_forward(sub)
        else:
            inner = self._experts(sub)
        around = Work(
            moved_bytes=3 * self._residual_bytes,
            saved_bytes=self._residual_bytes,  # The first matmul's input.
            operators=1,
            exchanges=2,
        )
        return sum([self._block_norm()] * sub.norms, inner + around)

    def _block_norm(self) -> Work:
        norm = self._norm(self.model.hidden / self.tp)
        return replace(norm, parameters=self.model.norm_parameters)

    def _norm(self, values: float) -> Work:
        if self.model.norm == "layer":  # One fused kernel, which keeps its input.
            size = values * self.value_bytes
            return Work(moved_bytes=2 * size, saved_bytes=size, operators=1)
        # Square, mean and two products in fp32, and casts in and out. The input and the
        # normalised values are kept.
        casts = 0 if self.value_bytes == FP32_BYTES else 2 * (self.value_bytes + FP32_BYTES)
        scaled_bytes = FP32_BYTES if self.model.norm == "rms-fp32" else self.value_bytes
        return Work(
            moved_bytes=values * (5 * FP32_BYTES + 2 * scaled_bytes + casts),
            saved_bytes=values * (FP32_BYTES + scaled_bytes),
            operators=8,
        )

    def _attention(self, whole: Attention) -> Work:
        sub = whole.replace(
            heads=ceil_div(whole.heads, self.tp), kv_heads=ceil_div(whole.kv_heads, self.tp)
        )
        hidden, q, kv = self.model.hidden, sub.heads * sub.head_dim, sub.kv_heads * sub.head_dim
        outputs = [sub.qkv_width] if sub.fused_qkv else [q, kv, kv]
        rotated = 0 if self.model.learned_positions else q + kv
        # Values that are a view of a fused projection keep all of it alive.
        kept = sub.qkv_width + q + (rotated if sub.fused_qkv else 0)
        work = Work(
            parameters=sub.parameters(hidden),
            matmuls=(*(Matmul(hidden, width) for width in outputs), Matmul(q, hidden)),
            attentions=(sub,),
            moved_bytes=(10 * rotated + sub.qkv_width + q) * self.value_bytes,
            saved_bytes=kept * self.value_bytes,
            operators=20 + 14 * bool(rotated),
        )
        return work + self._norm(q) + self._norm(kv) if sub.qk_norm else work

    def _feed_forward(self, whole: FeedForward) -> Work:
        sub = whole.replace(width=ceil_div(whole.width, self.tp))
        hidden, row_bytes = self.model.hidden, sub.width * self.value_bytes
        # Without a gate, the activation is GPT-2's, which is written out in eight operators.
        passes, kept, operators = (5, 4, 5) if sub.gated else (18, 5, 12)
        return Work(
            parameters=sub.parameters(hidden),
            matmuls=(*[Matmul(hidden, sub.width)] * (1 + sub.gated), Matmul(sub.width, hidden)),
            moved_bytes=passes * row_bytes,
            saved_bytes=kept * row_bytes,
            operators=operators,
        )

    def _experts(self, whole: Experts) -> Work:
        sub = whole.replace(width=ceil_div(whole.width, self.tp))
        hidden, routed_bytes = self.model.hidden, sub.active * self.value_bytes
        return Work(
            parameters=sub.parameters(hidden),
            matmuls=(
                Matmul(hidden, sub.count),
                Matmul(hidden, 2 * sub.width, sub.count, sub.active),
                Matmul(sub.width, hidden, sub.count, sub.active),
            ),
            # Each token is copied out to its experts, weighted, put back in order and summed.
            moved_bytes=(8 * hidden + 5 * sub.width) * routed_bytes,
            saved_bytes=(3 * hidden + 4 * sub.width) * routed_bytes + sub.count * FP32_BYTES,
            operators=30,
        )
