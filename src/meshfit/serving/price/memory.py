"""How an engine shares out a device's memory, and the cache that is left."""

from collections.abc import Sequence
from typing import NamedTuple

from meshfit.hardware.device import Device
from meshfit.serving.engine import Engine
from meshfit.serving.plan import Setup
from meshfit.serving.price.shard import Shard
from meshfit.units import GIB, ceil_div

# What the driver keeps of nvidia-smi's total, where a device's figure does not leave it out.
_DRIVER_GIB = 0.46
# Outside PyTorch's allocator: libraries' workspaces, and the buffers of collectives.
_LIBRARIES_GIB, _COLLECTIVES_GIB = 0.25, 1.85
# At the peak of sampling: logits in fp32, a sorted copy, its indices' share, and a mask.
_LOGIT_BYTES = 14
_HIDDEN_COPIES, _WIDE_BYTES = 6, 2


class Footprint(NamedTuple):
    """One device of a stage."""

    total_bytes: float
    weight_bytes: float
    activation_bytes: float
    other_bytes: float
    cache_bytes: float  # Below 0 if the rest is already too much.
    host_bytes: float


class Cache(NamedTuple):
    """That of one attention rank. Bytes are those on its tightest stage's device."""

    capacity_bytes: int
    block_tokens: int
    # A token takes `full_bytes`, and `window_bytes` more while it is among the last `window`.
    full_bytes: int
    window_bytes: int
    window: int
    state_bytes: int  # A sequence takes these whatever its length.
    host_bytes: int = 0  # A second tier, for prefixes that the device has evicted.

    @property
    def tokens(self) -> int:
        """The capacity as engines log it, where a token is in every layer."""
        token_bytes = self.full_bytes + self.window_bytes
        blocks = self.capacity_bytes // (token_bytes * self.block_tokens) if token_bytes else 0
        return blocks * self.block_tokens

    def sequence_bytes(self, tokens: int) -> int:
        blocks, most = ceil_div(tokens, self.block_tokens), ceil_div(self.window, self.block_tokens)
        paged = self.full_bytes * blocks + self.window_bytes * min(blocks, most)
        return paged * self.block_tokens + self.state_bytes


def footprint(
    shard: Shard, draft: Shard | None, device: Device, engine: Engine, setup: Setup
) -> Footprint:
    total = (device.memory_gib - _DRIVER_GIB * (device.kind != "cpu")) * GIB
    host = sum(shard.host_bytes(setup))
    weights = shard.weight_bytes - host
    if draft:
        weights += draft.weight_bytes - (0 if draft.embedding else draft.head_bytes)
    forward = setup.batch_tokens * (shard.widest + _HIDDEN_COPIES * shard.hidden) * _WIDE_BYTES
    sampling = setup.max_batch * shard.vocab * _LOGIT_BYTES
    sampling += setup.batch_tokens * 3 * shard.hidden * _WIDE_BYTES
    activations = max(forward, sampling)
    other = (_LIBRARIES_GIB + _COLLECTIVES_GIB * (setup.width > 1)) * GIB
    free = total - weights - activations - other
    cache = {
        "all": free - total * (1 - setup.memory_share),
        "static": min(free, total * setup.memory_share - weights),
        "free": min(free, free * setup.memory_share),
    }[engine.budget]
    if setup.offload == "cache":
        host += setup.host_cache_gib * GIB / setup.devices
    return Footprint(total, weights, activations, other, cache, host)


def cache_of(
    shards: Sequence[Shard],
    draft: Shard | None,
    footprints: Sequence[Footprint],
    engine: Engine,
    setup: Setup,
) -> Cache:
    """Every stage gets as many blocks as the tightest has room for."""
    host = setup.host_cache_gib * GIB / setup.devices * (setup.offload == "cache")
    caches = []
    for shard, memory in zip(shards, footprints, strict=True):
        full, near = shard.full_bytes + shard.sparse_bytes, shard.window_bytes
        if draft and shard is shards[-1]:
            full += draft.full_bytes + draft.sparse_bytes + draft.window_bytes
        if not engine.frees_windows:
            full, near = full + near, 0
        room = memory.cache_bytes
        if host and engine.computes_on_host and room >= 0:
            room = host
        caches.append(
            Cache(
                capacity_bytes=max(0, int(room)),
                block_tokens=engine.block_tokens,
                full_bytes=round(full),
                window_bytes=round(near),
                window=shard.window if near else 0,
                state_bytes=round(shard.state_bytes),
                host_bytes=0 if engine.computes_on_host else int(host),
            )
        )
    return min(caches, key=lambda cache: cache.capacity_bytes / max(1, cache.sequence_bytes(4096)))
