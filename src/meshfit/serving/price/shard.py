"""What one device of a pipeline stage holds, and what a token asks of it, in plain counts."""

from collections import Counter
from dataclasses import dataclass, replace

from meshfit.model.architecture import (
    Architecture,
    Attention,
    Experts,
    FeedForward,
    LatentAttention,
    Recurrent,
)
from meshfit.serving.engine import LLAMA_CPP
from meshfit.serving.formats import CACHE_BITS, WEIGHTS
from meshfit.serving.plan import Service, Setup
from meshfit.units import ceil_div

_STATE_BYTES, _WIDE_BYTES = 4, 2
# A sublayer's kernels, with its norm. A profile has the further ones of routing.
_KERNELS = {
    "attention": 6,
    "latent_attention": 11,
    "recurrent": 8,
    "feed_forward": 4,
    "experts": 4,
}


@dataclass
class Shard:
    """Weights are counted in values. FLOPs are those of one token against one key."""

    hidden: int
    weight_bits: float
    rest_bits: float
    # Matrices that every token passes, in the weights' format and left wider.
    packed: float = 0
    unpacked: float = 0
    embedding: float = 0  # Unless it is the head as well.
    head: float = 0
    borrows_tables: bool = False  # Whether those two are another model's.
    vocab: int = 0
    experts: float = 0
    expert_layers: int = 0
    expert_count: int = 1
    active_experts: int = 0
    expert_width: float = 0  # What one device has of an expert's.
    widest: float = 0  # A token's largest activation, in values.
    inner: float = 0  # All its activations between two matmuls.

    # Attention to the whole context, and that to a window of it.
    full_layers: int = 0
    window_layers: int = 0
    window: int = 0
    full_bytes: float = 0  # Cached, for each token.
    window_bytes: float = 0
    # Cached for the whole context, of which a token reads only a window's worth.
    sparse_bytes: float = 0
    full_flops: float = 0
    window_flops: float = 0
    # Decoding attends to a latent as it is, while a prompt expands it first.
    full_decode_flops: float = 0
    window_decode_flops: float = 0
    state_bytes: float = 0  # Recurrent, for each sequence.

    sublayers: int = 0
    kernels: int = 0
    packed_matmuls: int = 0
    reductions: int = 0  # Among the tensor ranks, but for those of experts.
    small_reductions: int = 0

    @property
    def dense_bytes(self) -> float:
        return (self.packed * self.weight_bits + self.unpacked * self.rest_bits) / 8

    @property
    def expert_bytes(self) -> float:
        return self.experts * self.weight_bits / 8

    @property
    def head_bytes(self) -> float:
        return self.head * self.rest_bits / 8

    @property
    def weight_bytes(self) -> float:
        tables = self.head_bytes + self.embedding * self.rest_bits / 8
        return self.dense_bytes + self.expert_bytes + (0 if self.borrows_tables else tables)

    def host_bytes(self, setup: Setup) -> tuple[float, float]:
        """Of the dense weights and of the experts, those that stay in host memory."""
        share = setup.host_share if setup.offload in ("weights", "experts") else 0.0
        return self.dense_bytes * share * (setup.offload == "weights"), self.expert_bytes * share


def stage_shards(service: Service, setup: Setup) -> list[Shard]:
    shards, start = [], 0
    for count in setup.layers:
        shards.append(shard_of(service, service.model, setup, range(start, start + count)))
        start += count
    return shards


def draft_shard(service: Service, setup: Setup) -> Shard | None:
    """It lives on the last stage's devices."""
    if service.speculation is None:
        return None
    if draft := service.speculation.draft:
        return shard_of(service, draft, setup, range(draft.layers))
    model = service.model
    block = shard_of(service, model, setup, range(model.layers - 1, model.layers))
    return replace(block, borrows_tables=True)


def shard_of(service: Service, model: Architecture, setup: Setup, layers: range) -> Shard:
    weights, tp, hidden = WEIGHTS[service.weights], setup.tp, model.hidden
    rest_bits = weights.rest_bits
    if service.weights == "mxfp4" and service.engine == LLAMA_CPP:
        rest_bits = WEIGHTS["q8_0"].bits
    shard = Shard(hidden, weights.bits, rest_bits)
    only_experts = _quantises_only_experts(service.weights, model)
    cache_bytes = CACHE_BITS[service.kv_cache] / 8
    for kind, count in Counter(model.pattern[layers.start : layers.stop]).items():
        for sub in model.kinds[kind].sublayers:
            shard.sublayers += count
            shard.kernels += count * _KERNELS[sub.kind]
            if sub.kind == "experts":
                _add_experts(shard, sub, count, setup)
                continue
            # A shared expert's output joins the routed ones' before they are reduced.
            shard.reductions += count * (sub.kind != "feed_forward" or sub.norms > 0)
            if sub.kind == "attention":
                values = _add_attention(shard, sub, count, tp, cache_bytes)
            elif sub.kind == "latent_attention":
                values = _add_latent(shard, sub, count, tp, cache_bytes)
            elif sub.kind == "recurrent":
                values = _add_recurrent(shard, sub, count, tp)
            else:
                values = _add_feed_forward(shard, sub, count, tp)
            if only_experts:
                shard.unpacked += count * values
            else:
                shard.packed += count * values
                shard.packed_matmuls += 2 * count
    table = ceil_div(model.vocab, tp) * (model.embedding_width or hidden)
    if layers.stop == model.layers:
        shard.head, shard.vocab = table, model.vocab
    if layers.start == 0 and not (model.tied_head and shard.head):
        shard.embedding = table
    return shard


def _quantises_only_experts(weights: str, model: Architecture) -> bool:
    """As published 4-bit checkpoints do: all in mxfp4, and those with latent attention."""
    if WEIGHTS[weights].bits > 5 or WEIGHTS[weights].gguf or not model.fewest_experts:
        return False
    kinds = (sub.kind for sub in model.sublayers)
    return weights == "mxfp4" or "latent_attention" in kinds


def _add_attention(shard: Shard, sub: Attention, count: int, tp: int, value_bytes: float) -> float:
    """With more ranks than key heads, each holds a whole copy of one."""
    heads, kv_heads = ceil_div(sub.heads, tp), ceil_div(sub.kv_heads, tp)
    cached = count * 2 * kv_heads * sub.head_dim * value_bytes
    flops = count * 4 * heads * sub.head_dim
    if sub.window:
        shard.window_layers += count
        shard.window = max(shard.window, sub.window)
        shard.window_bytes += cached
        shard.window_flops += flops
        shard.window_decode_flops += flops
    else:
        shard.full_layers += count
        shard.full_bytes += cached
        shard.full_flops += flops
        shard.full_decode_flops += flops
    width = ((2 + sub.gated) * heads + 2 * kv_heads) * sub.head_dim
    shard.inner += count * width
    shard.kernels += count * sub.qk_norm * 2
    # A norm over all the heads together needs the other ranks' sums.
    shard.small_reductions += count * sub.wide_qk_norm
    return shard.hidden * width


def _add_latent(
    shard: Shard, sub: LatentAttention, count: int, tp: int, value_bytes: float
) -> float:
    """Every tensor rank keeps the whole latent, and the projections down to it."""
    heads, latent = ceil_div(sub.heads, tp), sub.kv_rank + sub.rope_dim
    cached = count * latent * value_bytes
    flops = count * 2 * heads * (sub.qk_dim + sub.v_dim)
    decode_flops = count * 2 * heads * (latent + sub.kv_rank)
    shard.full_layers += count
    if sub.attended:
        # The indexer scores every key, in fp8, and attention reads only those that it picks.
        index_flops = count * sub.index_heads * sub.index_dim
        shard.full_bytes += count * sub.index_dim
        shard.full_flops += index_flops
        shard.full_decode_flops += index_flops
        shard.window = max(shard.window, sub.attended)
        shard.sparse_bytes += cached
        shard.window_flops += decode_flops
        shard.window_decode_flops += decode_flops
    else:
        shard.full_bytes += cached
        shard.full_flops += flops
        shard.full_decode_flops += decode_flops
    shard.inner += count * heads * (2 * sub.qk_dim + 2 * sub.v_dim)
    return sub.model_copy(update={"heads": heads}).parameters(shard.hidden)


def _add_recurrent(shard: Shard, sub: Recurrent, count: int, tp: int) -> float:
    convolution_bytes = sub.conv_width * (sub.conv_kernel - 1) * _WIDE_BYTES
    shard.state_bytes += count * (sub.inner * sub.state * _STATE_BYTES + convolution_bytes) / tp
    shard.inner += count * (sub.in_width + sub.inner) / tp
    shard.widest = max(shard.widest, (sub.in_width + sub.inner) / tp)
    return sub.parameters(shard.hidden) / tp


def _add_feed_forward(shard: Shard, sub: FeedForward, count: int, tp: int) -> float:
    width = (2 + sub.gated) * sub.width / tp
    shard.inner += count * width
    shard.widest = max(shard.widest, width)
    return sub.parameters(shard.hidden) / tp


def _add_experts(shard: Shard, sub: Experts, count: int, setup: Setup) -> None:
    each = sub.expert_parameters(shard.hidden)
    held = ceil_div(sub.count, setup.ep) * setup.ep / setup.width
    shard.experts += count * held * each
    shard.unpacked += count * (sub.parameters(shard.hidden) - sub.count * each)
    shard.expert_layers += count
    shard.packed_matmuls += 2 * count
    shard.expert_width = sub.width * setup.ep / setup.width
    shard.expert_count, shard.active_experts = sub.count, sub.active
    # Each of a token's experts has its own copy of the token, and of what comes out.
    width = sub.active * ((2 + sub.gated) * sub.width / setup.tp + 2 * shard.hidden / setup.ep)
    shard.inner += count * width
    shard.widest = max(shard.widest, width)
