"""Whole documents through torch's own choice of fused kernel: one causal call for each length."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from meshfit.runtime.attention.rule import Rule


def is_plainly_causal(q: Tensor, v: Tensor, documents: Sequence[int], rule: Rule) -> bool:
    longest = max(documents)
    return rule.cap is None and longest <= (rule.window or longest) and q.shape[2] == v.shape[2]


def causal_attention(
    query: Tensor, key: Tensor, value: Tensor, documents: Sequence[int], rule: Rule
) -> Tensor:
    """On [T, heads, D]. This is several times faster than one call with a mask."""
    runs = [(length, len(list(run))) for length, run in itertools.groupby(documents)]
    sizes = [length * count for length, count in runs]
    # One split has one backward operator. Slices would each fill a whole gradient with zeros.
    wholes = (query, rule.in_even_groups(key), rule.in_even_groups(value))
    parts = [[whole] if len(sizes) == 1 else whole.split(sizes) for whole in wholes]
    outputs = []
    for (length, count), *inputs in zip(runs, *parts, strict=True):
        q, k, v = (part.unflatten(0, (count, length)).transpose(1, 2) for part in inputs)
        outputs.append(_fused(q, k, v, rule.scale).transpose(1, 2).flatten(0, 1))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _fused(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    if q.dtype == torch.float32 and q.device.type != "cpu":
        # CUDA's fused fp32 kernel has no grouped queries, and its fallback keeps every score.
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for each in (k, v))
    return functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=scale, enable_gqa=k.shape[1] != q.shape[1]
    )
