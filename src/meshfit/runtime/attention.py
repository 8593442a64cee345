"""Attention over a row of packed documents, none of which sees another.

Shapes: B documents of one length, H heads, T tokens, D a head's width.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from meshfit.training.price.unit_time import QUERY_BLOCK


def packed_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    documents: Sequence[int],
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """For transformers' `AttentionInterface`: takes [1, H, T, D], and gives [1, T, H, D].

    One causal call for each length is several times faster than one call with a mask.
    """
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    runs = [(length, len(list(run))) for length, run in itertools.groupby(documents)]
    sizes = [length * count for length, count in runs]
    # One split has one backward operator. Slices would each fill a whole gradient with zeros.
    parts = [_split(whole.squeeze(0).transpose(0, 1), sizes) for whole in (query, key, value)]
    outputs = []
    for (length, count), *inputs in zip(runs, *parts, strict=True):
        q, k, v = (part.unflatten(0, (count, length)).transpose(1, 2) for part in inputs)
        if softcap is None and length <= (sliding_window or length):
            output = _fused(q, k, v, scale)
        else:
            output = _blocked(q, k, v, scale, sliding_window or length, softcap)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).unsqueeze(0), None


def _split(tokens: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return [tokens] if len(sizes) == 1 else tokens.split(sizes)


def _fused(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    if q.dtype == torch.float32 and q.device.type != "cpu":
        # CUDA's fused fp32 kernel has no grouped queries, and its fallback keeps every score.
        k, v = _for_each_head(q, k), _for_each_head(q, v)
    return functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=scale, enable_gqa=k.shape[1] != q.shape[1]
    )


def _blocked(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, cap: float | None
) -> Tensor:
    """A block of queries at a time, recomputed in the backward pass, so no score is kept."""
    outputs = []
    for index, block in enumerate(q.split(QUERY_BLOCK, dim=2)):
        start = index * QUERY_BLOCK
        seen = slice(max(0, start - window + 1), start + block.shape[2])
        arguments = (block, k[:, :, seen], v[:, :, seen], scale, window, cap)
        outputs.append(
            checkpoint(_masked, *arguments, use_reentrant=False, preserve_rng_state=False)
        )
    return torch.cat(outputs, dim=2)


def _masked(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, cap: float | None
) -> Tensor:
    """The queries are those of the last keys."""
    positions = torch.arange(k.shape[2], device=q.device)
    distance = positions[-q.shape[2] :, None] - positions
    allowed = (distance >= 0) & (distance < window)
    k, v = _for_each_head(q, k), _for_each_head(q, v)
    if cap is None:
        return functional.scaled_dot_product_attention(q, k, v, attn_mask=allowed, scale=scale)
    scores = torch.tanh(q @ k.mT * (scale / cap)) * cap
    return scores.masked_fill(~allowed, -torch.inf).softmax(-1, dtype=torch.float32).to(v.dtype) @ v


def _for_each_head(q: Tensor, shared: Tensor) -> Tensor:
    return shared.repeat_interleave(q.shape[1] // shared.shape[1], dim=1)
