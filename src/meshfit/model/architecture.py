"""A decoder as the planner sees it: blocks of sublayers, with no family's name."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from meshfit.values import Count, Index, Value

MAX_LAYERS = 4096
_CACHE_VALUE_BYTES = 2  # bf16

# "rms" casts back before its scale is applied, "rms-fp32" after; "layer" has a bias as well.
Norm = Literal["rms", "rms-fp32", "layer"]


class Attention(Value):
    kind: Literal["attention"] = "attention"
    heads: Count
    kv_heads: Count
    head_dim: Count
    window: Count | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    soft_cap: bool = False
    fused_qkv: bool = False
    norms: Count = 1

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    def parameters(self, hidden: int) -> int:
        matrices = hidden * (self.qkv_width + self.heads * self.head_dim)
        biases = self.qkv_bias * self.qkv_width + self.out_bias * hidden
        return matrices + biases + self.qk_norm * 2 * self.head_dim


class FeedForward(Value):
    kind: Literal["feed_forward"] = "feed_forward"
    width: Count
    gated: bool = True
    bias: bool = False
    norms: Count = 1

    def parameters(self, hidden: int) -> int:
        inputs = 2 if self.gated else 1
        return (inputs + 1) * hidden * self.width + self.bias * (inputs * self.width + hidden)


class Experts(Value):
    """Gated feed-forward experts, of which a router picks `active` for each token."""

    kind: Literal["experts"] = "experts"
    count: Count
    active: Count
    width: Count
    norms: Count = 1

    def expert_parameters(self, hidden: int) -> int:
        return 3 * hidden * self.width

    def parameters(self, hidden: int) -> int:
        return self.count * (self.expert_parameters(hidden) + hidden)


Sublayer = Attention | FeedForward | Experts


class Block(Value):
    sublayers: tuple[Annotated[Sublayer, Field(discriminator="kind")], ...] = Field(min_length=1)


class Architecture(Value):
    """Layer `i` is `kinds[pattern[i]]`, so that each distinct block is stored and priced once."""

    name: str
    hidden: Count
    vocab: Count
    context: Count
    tied_head: bool
    learned_positions: bool = False
    capped_logits: bool = False
    norm: Norm = "rms"
    kinds: tuple[Block, ...]
    pattern: tuple[Index, ...] = Field(min_length=1, max_length=MAX_LAYERS)

    @model_validator(mode="after")
    def _pattern_names_kinds(self) -> Self:
        if max(self.pattern) >= len(self.kinds):
            raise ValueError(f"pattern names block {max(self.pattern)}, which kinds does not have")
        return self

    @classmethod
    def of_blocks(cls, blocks: Sequence[Block], **fields: object) -> Self:
        kinds = tuple(dict.fromkeys(blocks))
        pattern = tuple(kinds.index(block) for block in blocks)
        return cls.model_validate({"kinds": kinds, "pattern": pattern, **fields})

    @property
    def layers(self) -> int:
        return len(self.pattern)

    @property
    def sublayer_counts(self) -> Counter[Sublayer]:
        return Counter(sub for kind in self.pattern for sub in self.kinds[kind].sublayers)

    @property
    def fewest_heads(self) -> int:
        subs = (sub for block in self.kinds for sub in block.sublayers)
        return min((sub.heads for sub in subs if isinstance(sub, Attention)), default=1)

    @property
    def norm_parameters(self) -> int:
        return self.hidden * (2 if self.norm == "layer" else 1)

    @property
    def parameters(self) -> int:
        """Every trained value, with a tied head counted once."""
        rows = self.vocab * (1 if self.tied_head else 2) + self.learned_positions * self.context
        blocks = sum(
            count * (sub.parameters(self.hidden) + sub.norms * self.norm_parameters)
            for sub, count in self.sublayer_counts.items()
        )
        return rows * self.hidden + blocks + self.norm_parameters

    @property
    def active_parameters(self) -> int:
        """All but the experts that a token is not routed to."""
        return self.parameters - sum(
            count * (sub.count - sub.active) * sub.expert_parameters(self.hidden)
            for sub, count in self.sublayer_counts.items()
            if isinstance(sub, Experts)
        )

    def kv_bytes(self, tokens: int) -> int:
        """The bf16 attention cache of one sequence."""
        return _CACHE_VALUE_BYTES * sum(
            count * 2 * sub.kv_heads * sub.head_dim * min(tokens, sub.window or tokens)
            for sub, count in self.sublayer_counts.items()
            if isinstance(sub, Attention)
        )
