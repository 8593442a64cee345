"""Conversions. Memory is counted in binary units, rates in decimal ones."""

MIB = 2**20
GIB = 2**30
GB = 1e9
TFLOP = 1e12
SECONDS_PER_HOUR = 3600


def ceil_div(amount: int, parts: int) -> int:
    return -(-amount // parts)


def even_runs(count: int, parts: int) -> list[range]:
    """`range(count)` in `parts` runs whose lengths differ by one at most, the longer ones first."""
    each, longer = divmod(count, parts)
    edges = [part * each + min(part, longer) for part in range(parts + 1)]
    return list(map(range, edges, edges[1:]))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
