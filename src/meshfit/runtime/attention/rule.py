"""What one layer's attention computes."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rule(NamedTuple):
    scale: float
    window: int | None  # A query sees this many keys, its own included.
    cap: float | None
    # Each query head's key head, where a rank's groups are not all of one size.
    key_heads: tuple[int, ...] | None = None

    def for_heads(self, key_heads: tuple[int, ...]) -> "Rule":
        """`key_heads` may start anywhere: the rank has only those that it names."""
        own = tuple(head - key_heads[0] for head in key_heads)
        even = len({own.count(head) for head in own}) == 1
        return self._replace(key_heads=None if even else own)

    def in_even_groups(self, keys: Tensor) -> Tensor:
        """[T, K, D], with the heads repeated if kernels could not match them to the queries."""
        return keys if self.key_heads is None else keys.index_select(1, self._index(keys))

    def summed(self, gradient: Tensor, like: Tensor) -> Tensor:
        """From the gradient of `in_even_groups(like)` to that of `like`."""
        if self.key_heads is None:
            return gradient
        return gradient.new_zeros(like.shape).index_add_(1, self._index(like), gradient)

    def _index(self, keys: Tensor) -> Tensor:
        return torch.tensor(self.key_heads, device=keys.device)
