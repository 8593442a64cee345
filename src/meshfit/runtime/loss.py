"""Cross-entropy and its gradients, a chunk of tokens at a time.

Shapes: T labelled tokens, H the hidden size, V the vocabulary.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Gradients(NamedTuple):
    """Where the gradients of `scale` times the summed loss go."""

    scale: float
    hidden: Tensor  # [T, H], overwritten.
    weight: Tensor  # [V, H] in fp32, added to.


@torch.no_grad()
def cross_entropy_sum(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    chunk_tokens: int,
    cap: float | None = None,
    gradients: Gradients | None = None,
) -> Tensor:
    """Only one chunk's logits exist at a time, and they become their own gradient in place."""
    total = torch.zeros((), dtype=torch.float32, device=hidden.device)
    chunks = -(-len(targets) // chunk_tokens)
    for index in range(chunks):
        rows = slice(len(targets) * index // chunks, len(targets) * (index + 1) // chunks)
        total += _chunk(hidden[rows], weight, targets[rows, None], cap, gradients, rows)
    return total


def _chunk(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    cap: float | None,
    gradients: Gradients | None,
    rows: slice,
) -> Tensor:
    logits = (hidden @ weight.T).float()  # [T, V]
    slope = None
    if cap is not None:
        logits.div_(cap).tanh_()
        slope = logits.square().neg_().add_(1) if gradients else None
        logits.mul_(cap)
    logits.sub_(logits.amax(dim=1, keepdim=True))
    chosen = logits.gather(1, targets)
    sums = logits.exp_().sum(dim=1, keepdim=True)
    if gradients is not None:
        grad = logits.mul_(gradients.scale / sums)
        grad.scatter_add_(1, targets, torch.full_like(chosen, -gradients.scale))
        grad = (grad if slope is None else grad.mul_(slope)).to(weight.dtype)
        torch.mm(grad, weight, out=gradients.hidden[rows])
        if weight.dtype == gradients.weight.dtype:
            gradients.weight.addmm_(grad.T, hidden)
        else:
            gradients.weight.add_(grad.T @ hidden)
    return (sums.log() - chosen).sum()
