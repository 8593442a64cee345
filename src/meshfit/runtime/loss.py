"""Cross-entropy and its gradients, a chunk of tokens at a time, over a split vocabulary.

Shapes: T labelled tokens, H the hidden size, V this rank's part of the vocabulary.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from meshfit.runtime.matmuls import add_product
from meshfit.runtime.parallel.exchange import gathering
from meshfit.runtime.parallel.group import Group


class Head(NamedTuple):
    weight: Tensor  # [V, H]
    bias: Tensor | None = None
    cap: float | None = None
    group: Group = Group()  # The ranks that share the vocabulary,
    first: int = 0  # and where this one's part starts.


class Gradients(NamedTuple):
    """Where the gradients of `scale` times the summed loss go."""

    scale: float
    hidden: Tensor  # [T, H], overwritten with this rank's term.
    weight: Tensor | None  # [V, H] in fp32, added to. None if it is frozen.
    bias: Tensor | None = None


@torch.no_grad()
def cross_entropy_sum(
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    chunk_tokens: int,
    gradients: Gradients | None = None,
) -> Tensor:
    """Only one chunk's logits exist at a time, and they become their own gradient in place."""
    total = torch.zeros((), dtype=torch.float32, device=hidden.device)
    chunks = -(-len(targets) // chunk_tokens)
    for index in range(chunks):
        rows = slice(len(targets) * index // chunks, len(targets) * (index + 1) // chunks)
        total += _chunk(hidden[rows], head, targets[rows, None] - head.first, gradients, rows)
    return total


def _chunk(
    hidden: Tensor, head: Head, targets: Tensor, gradients: Gradients | None, rows: slice
) -> Tensor:
    logits = functional.linear(hidden, head.weight, head.bias).float()  # [T, V]
    slope = None
    if head.cap is not None:
        logits.div_(head.cap).tanh_()
        slope = logits.square().neg_().add_(1) if gradients else None
        logits.mul_(head.cap)
    columns = targets.clamp(0, len(head.weight) - 1)
    here = (columns == targets).float()
    own_top, own_chosen = logits.amax(dim=1, keepdim=True), logits.gather(1, columns) * here
    own = torch.cat([own_top, logits.sub_(own_top).exp_().sum(dim=1, keepdim=True), own_chosen], 1)
    # Three numbers for each token are all that the ranks exchange.
    tops, sums, chosen = gathering(head.group).there(own).view(-1, len(own), 3).split(1, dim=2)
    top = tops.amax(0)
    total: Tensor = (sums * (tops - top).exp()).sum(0)
    if gradients is not None:
        grad = logits.mul_(gradients.scale * (own_top - top).exp() / total)
        grad.scatter_add_(1, columns, -gradients.scale * here)
        grad = grad if slope is None else grad.mul_(slope)
        if gradients.bias is not None:
            gradients.bias.add_(grad.sum(0))
        grad = grad.to(head.weight.dtype)
        torch.mm(grad, head.weight, out=gradients.hidden[rows])
        if gradients.weight is not None:
            add_product(gradients.weight, grad.T, hidden)
    return torch.sum(total.log() + (top - chosen.sum(0)))
