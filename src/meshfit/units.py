"""Conversions. Memory is counted in binary units, rates in decimal ones."""

MIB = 2**20
GIB = 2**30
GB = 1e9
TFLOP = 1e12
SECONDS_PER_HOUR = 3600


def ceil_div(amount: int, parts: int) -> int:
    return -(-amount // parts)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
