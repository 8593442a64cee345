"""How a job is optimised, and in which order it sees its samples. No layout changes either."""

import functools
import hashlib
import math
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import Field

from meshfit.values import Index, NonNegative, Positive, Value

BETAS = (0.9, 0.95)
EPSILON = 1e-8
# Of forward-only tuning: how far the weights are perturbed, and the rate unless one is given.
PERTURBATION, FORWARD_ONLY_LR = 1e-3, 1e-6
_FEISTEL_ROUNDS = 6


class Recipe(Value):
    lr: NonNegative = 5e-5
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Index = 0
    weight_decay: NonNegative = 0.0
    decay_all: bool = False  # Whether the weight decay also applies to norms and biases.
    clip: NonNegative = 1.0  # The largest gradient norm; 0 leaves gradients as they are.
    aux_loss: NonNegative = 0.0  # The weight of the routers' balancing loss.
    lora_alpha: Positive | None = None  # None means twice the rank.
    # Whether LoRA also trains the embeddings of template tokens that the base never learnt.
    train_new_tokens: bool = True
    seed: Annotated[Index, Field(lt=2**63)] = 0

    def lr_at(self, step: int, steps: int) -> float:
        """The rate of `step` of `steps`, counted from 1, as transformers' schedulers give it."""
        done = step - 1
        if done < self.warmup_steps:
            return self.lr * done / self.warmup_steps
        progress = (done - self.warmup_steps) / max(1, steps - self.warmup_steps)
        decay = {
            "constant": 1.0,
            "linear": 1.0 - progress,
            "cosine": (1.0 + math.cos(math.pi * progress)) / 2,
        }
        return self.lr * decay[self.lr_schedule]


def derived_seed(*parts: int | str) -> int:
    """A seed of its own for each combination, the same everywhere."""
    return int.from_bytes(hashlib.sha256(" ".join(map(str, parts)).encode()).digest()[:4])


def step_samples(seed: int, taken: int, global_batch: int, samples: int) -> list[int]:
    """Those after `taken` others. Each epoch is a new shuffle, and a step may straddle two."""
    places = (divmod(position, samples) for position in range(taken, taken + global_batch))
    return [_shuffled(index, samples, b"%d %d" % (seed, epoch)) for epoch, index in places]


def _shuffled(index: int, size: int, key: bytes) -> int:
    """Where a keyed permutation of `range(size)` sends `index`.

    A Feistel network needs no table of the corpus, and no library's random stream, which could
    change between a run and its resumption. Results beyond `size` go through it again.
    """
    half_bits = max(1, ((size - 1).bit_length() + 1) // 2)
    mask, hashed = (1 << half_bits) - 1, _round_function(key)
    while True:
        left, right = index >> half_bits, index & mask
        for round_ in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (hashed(round_, right) & mask)
        index = left << half_bits | right
        if index < size:
            return index


@functools.lru_cache(maxsize=2)
def _round_function(key: bytes) -> Callable[[int, int], int]:
    """Returns an epoch's hash. Its few distinct results are kept, since hashing is slow."""

    @functools.cache
    def hashed(round_: int, half: int) -> int:
        digest = hashlib.blake2b(b"%s %d %d" % (key, round_, half), digest_size=8).digest()
        return int.from_bytes(digest)

    return hashed
