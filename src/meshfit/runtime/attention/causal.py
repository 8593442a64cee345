"""Whole documents through a fused kernel.

Flash attention on a GPU takes all of them in one call. Elsewhere each length has a call of its own.
"""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from meshfit.runtime.attention.kernels import has_fused_kernel
from meshfit.runtime.attention.rule import Rule


def is_plainly_causal(q: Tensor, v: Tensor, documents: Sequence[int], rule: Rule) -> bool:
    longest = max(documents)
    return rule.cap is None and longest <= (rule.window or longest) and q.shape[2] == v.shape[2]


def causal_attention(
    query: Tensor, key: Tensor, value: Tensor, documents: Sequence[int], rule: Rule
) -> Tensor:
    """On [T, heads, D]. This is several times faster than one call with a mask."""
    runs = [(length, len(list(run))) for length, run in itertools.groupby(documents)]
    wholes = (query, rule.in_even_groups(key), rule.in_even_groups(value))
    if len(runs) > 1 and query.is_cuda and has_fused_kernel(query, value, rule):
        return in_one_call(*wholes, documents, rule.scale)
    sizes = [length * count for length, count in runs]
    # One split has one backward operator. Slices would each fill a whole gradient with zeros.
    parts = [[whole] if len(sizes) == 1 else whole.split(sizes) for whole in wholes]
    outputs = []
    for (length, count), *inputs in zip(runs, *parts, strict=True):
        q, k, v = (part.unflatten(0, (count, length)).transpose(1, 2) for part in inputs)
        outputs.append(_fused(q, k, v, rule.scale).transpose(1, 2).flatten(0, 1))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def in_one_call(q: Tensor, k: Tensor, v: Tensor, documents: Sequence[int], scale: float) -> Tensor:
    """The operator behind torch's `varlen_attn`, whose own arguments differ in every release."""
    edges, longest = _edges(tuple(documents), q.device), max(documents)
    output: Tensor = torch.ops.aten._flash_attention_forward(
        *(each.contiguous() for each in (q, k, v)),
        cum_seq_q=edges,
        cum_seq_k=edges,
        max_q=longest,
        max_k=longest,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
    )[0]
    return output


@functools.lru_cache(maxsize=64)
def _edges(documents: tuple[int, ...], device: torch.device) -> Tensor:
    """A copy to the device makes the host wait for it, so the layers share one."""
    return torch.tensor([0, *itertools.accumulate(documents)], dtype=torch.int32, device=device)


def _fused(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    if q.dtype == torch.float32 and q.device.type != "cpu":
        # CUDA's fused fp32 kernel has no grouped queries, and its fallback keeps every score.
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for each in (k, v))
    return functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=scale, enable_gqa=k.shape[1] != q.shape[1]
    )
