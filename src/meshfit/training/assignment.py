"""Deals one step's samples out to replicas and micro-batches. The same on every rank."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from meshfit.training.job import Job
from meshfit.training.plan import Plan
from meshfit.units import ceil_div, even_runs


class Piece(NamedTuple):
    """Tokens [start, stop) of one of the step's samples, on one replica."""

    sample: int
    start: int
    stop: int
    replica: int


MicroBatch = tuple[Piece, ...]


def assign(plan: Plan, lengths: Sequence[int]) -> list[MicroBatch]:
    """Balances tokens over the replicas by their shares, then fills micro-batches evenly.

    Every replica runs every micro-batch, even one that holds nothing of its own, because they
    may gather weights together.
    """
    longest_first = sorted(range(len(lengths)), key=lambda sample: -lengths[sample])
    hands = _deal(longest_first, lengths, plan.stages[0].batch_fractions)
    packed = [_pack(hand, lengths, plan.micro_batch_tokens) for hand in hands]
    return [
        tuple(
            Piece(sample, 0, lengths[sample], replica)
            for replica, bins in enumerate(packed)
            if index < len(bins)
            for sample in bins[index]
        )
        for index in range(max(1, *map(len, packed)))
    ]


def zigzag(length: int, ranks: int, rank: int) -> tuple[range, range]:
    """A context rank's tokens of a document: an early run and a late one, which evens out work."""
    runs = even_runs(length, 2 * ranks)
    return runs[rank], runs[-1 - rank]


def even_counts(job: Job, dp: int, micro_batch: int) -> list[tuple[int, int]]:
    """What `assign` gives the fullest replica of typical samples: (rows, micro-batches)."""
    rows = ceil_div(job.global_batch, dp)
    count = ceil_div(rows, max(1, micro_batch * job.longest // job.typical_load.tokens))
    each, larger = divmod(rows, count)
    return [pair for pair in ((each + 1, larger), (each, count - larger)) if pair[1]]


def _deal(
    samples: Sequence[int], lengths: Sequence[int], shares: Sequence[float]
) -> list[list[int]]:
    """Gives each sample to the hand that would be the least loaded, for its share, with it."""
    hands: list[list[int]] = [[] for _ in shares]
    # Among hands of one share only the lightest can win, so each share has a heap of its own.
    heaps: dict[float, list[tuple[int, int]]] = {}
    for hand, share in enumerate(shares):
        if share > 0:
            heaps.setdefault(share, []).append((0, hand))
    for sample in samples:
        length = lengths[sample]
        _, share = min(((heap[0][0] + length) / share, share) for share, heap in heaps.items())
        tokens, hand = heaps[share][0]
        heapq.heapreplace(heaps[share], (tokens + length, hand))
        hands[hand].append(sample)
    return hands


def _pack(samples: Sequence[int], lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Few bins, evenly filled, with at most `capacity` tokens in each."""
    count = ceil_div(sum(lengths[sample] for sample in samples), capacity)
    while count < len(samples):
        bins = _deal(samples, lengths, [1.0] * count)
        overfull = sum(sum(lengths[sample] for sample in bin_) > capacity for bin_ in bins)
        if not overfull:
            return bins
        count += ceil_div(overfull, 4)  # Many overfull bins need more than one new one.
    return [[sample] for sample in samples]
