"""Packs documents into samples, and repeats samples so that each data set has its share."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from meshfit.errors import MeshfitError
from meshfit.runtime.data.corpus import Document

_PACK_WINDOW = 4096
_CHUNK_SAMPLES = 2**18
_MOST_MIXED_SAMPLES = 10**9


def pack(documents: Iterable[Document], seq_len: int) -> Iterator[list[Document]]:
    """Joins documents into samples, longest first and each into the tightest gap. None is cut."""
    remaining = iter(documents)
    while window := list(itertools.islice(remaining, _PACK_WINDOW)):
        samples: list[list[Document]] = []
        gaps: list[tuple[int, int]] = []  # (free tokens, sample), in order.
        for document in sorted(window, key=lambda found: -len(found.ids)):
            position = bisect.bisect_left(gaps, (len(document.ids), 0))
            free, index = gaps.pop(position) if position < len(gaps) else (seq_len, len(samples))
            if index == len(samples):
                samples.append([])
            samples[index].append(document)
            bisect.insort(gaps, (free - len(document.ids), index))
        yield from samples


def weighted_counts(sizes: Sequence[int], weights: Sequence[float]) -> list[int]:
    """Returns each data set's samples in the shortest epoch that has them all at these shares."""
    scale = max(size / weight for size, weight in zip(sizes, weights, strict=True))
    if scale * sum(weights) > _MOST_MIXED_SAMPLES:
        raise MeshfitError(
            f"These --data-weights need more than {_MOST_MIXED_SAMPLES:,} samples in an epoch to "
            "use every row once. Choose weights that are closer to the data sets' sizes."
        )
    return [round(scale * weight) for weight in weights]


def weighted_order(sizes: Sequence[int], counts: Sequence[int]) -> Iterator[NDArray[np.int64]]:
    """Yields, in chunks, the stored sample that each sample of the epoch is.

    A data set is repeated whole as often as its count allows, and the rest are spread evenly.
    """
    starts = itertools.accumulate(sizes, initial=0)
    for start, size, count in zip(starts, sizes, counts, strict=False):
        rest = count % size
        for first in range(0, count, _CHUNK_SAMPLES):
            places = np.arange(first, min(first + _CHUNK_SAMPLES, count))
            is_whole_pass = places < count - rest
            yield start + np.where(
                is_whole_pass, places % size, places % size * size // max(rest, 1)
            )
