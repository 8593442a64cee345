"""Units, whole-number splits, and counts in words.

Memory is counted in binary units, and rates in decimal ones.
"""

import heapq
from collections.abc import Sequence

MIB = 2**20
GIB = 2**30
GB = 1e9
TFLOP = 1e12
SECONDS_PER_HOUR = 3600
_MOST_NAMED = 8


def ceil_div(amount: int, parts: int) -> int:
    return -(-amount // parts)


def apportion(count: int, shares: Sequence[float]) -> tuple[int, ...]:
    """Whole parts of `count`, with the largest of them, for its share, as small as can be."""
    total = sum(shares)
    parts = [int(round(count * share / total, 9)) for share in shares]
    further = [((parts[i] + 1) / share, i) for i, share in enumerate(shares) if share]
    heapq.heapify(further)
    for _ in range(count - sum(parts)):
        index = further[0][1]
        parts[index] += 1
        heapq.heapreplace(further, ((parts[index] + 1) / shares[index], index))
    return tuple(parts)


def even_runs(count: int, parts: int) -> list[range]:
    """`range(count)` in `parts` runs whose lengths differ by one at most, the longer ones first."""
    each, longer = divmod(count, parts)
    edges = [part * each + min(part, longer) for part in range(parts + 1)]
    return list(map(range, edges, edges[1:]))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(items: Sequence[object], joint: str = ", ") -> str:
    """The first few, for a message."""
    more = f" and {len(items) - _MOST_NAMED:,} more" if len(items) > _MOST_NAMED else ""
    return joint.join(map(str, items[:_MOST_NAMED])) + more
