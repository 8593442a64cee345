"""How well a matmul's shape fills a GPU, which computes it in waves of one tile a core."""

import math
from functools import lru_cache

# A library's choices of output tile, each with its speed against the largest's.
_TILES = ((128, 256, 1.0), (256, 128, 1.0), (128, 128, 0.9), (128, 64, 0.75), (64, 64, 0.6))
_DEPTH = 32  # A tile sums over the inner dimension in steps of this many.
# A deep matmul with few tiles is cut along its depth, into pieces no shallower than this.
_SPLIT_DEPTH, _MOST_SPLITS = 2048, 4
_LINE_BYTES = 128


@lru_cache(maxsize=2**14)
def waste(rows: float, columns: float, depth: float, batch: float, cores: int) -> float:
    """The time of the best tiling, over that of arithmetic spread perfectly; at least 1."""
    splits = max(1, min(_MOST_SPLITS, int(depth // _SPLIT_DEPTH)))
    best = math.inf
    for high, wide, speed in _TILES:
        tiles = math.ceil(rows / high) * math.ceil(columns / wide) * batch
        waves = min(math.ceil(tiles / cores), math.ceil(tiles * splits / cores) / splits)
        best = min(best, waves * cores * high * wide / speed)
    return best / (rows * columns * batch) * math.ceil(depth / _DEPTH) * _DEPTH / depth


def misalignment(*row_bytes: int) -> float:
    """0 for rows of whole cache lines, and a third more each time that their alignment halves."""
    return math.log2(_LINE_BYTES / math.gcd(_LINE_BYTES, *row_bytes)) / 3
