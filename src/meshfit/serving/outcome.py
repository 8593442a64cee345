"""What became of a trace's requests."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Moment(NamedTuple):
    """The whole deployment, over one of the equal spans that a run is cut into."""

    time_s: float
    waiting: float  # Requests, at most.
    running: float
    cache_share: float  # Of the fullest replica's cache, at most.


@dataclass(frozen=True)
class Outcome:
    requests: int
    too_long: int  # Longer than the context.
    too_large: int  # Within the context, but larger than a replica's whole cache.
    # Of each completed request, in the trace's order. One token has no time per output token.
    served: list[int]  # Its place in the trace.
    ttft_s: list[float]
    tpot_s: list[float | None]
    duration_s: float  # From the first arrival to the last token.
    input_tokens: int  # Those of the completed requests.
    output_tokens: int
    cached_tokens: int  # Of `input_tokens`, those that a cached prefix saved.
    preemptions: int
    joules: float | None
    moments: list[Moment]

    @property
    def completed(self) -> int:
        return len(self.served)

    @property
    def rejected(self) -> int:
        return self.too_long + self.too_large

    @property
    def output_tokens_per_s(self) -> float:
        return self.output_tokens / self.duration_s if self.duration_s else 0.0


def percentile(ordered: Sequence[float], percent: float) -> float:
    """Between the nearest ranks, as NumPy's is."""
    place = (len(ordered) - 1) * percent / 100
    low = ordered[math.floor(place)]
    return low + (ordered[math.ceil(place)] - low) * (place % 1)


def latency_ms(seconds: Sequence[float | None]) -> dict[str, float | None]:
    """The mean and three percentiles. Each is None if there are no times."""
    ordered = sorted(1e3 * each for each in seconds if each is not None)
    found = {f"p{p}": percentile(ordered, p) if ordered else None for p in (50, 90, 99)}
    return {"mean": math.fsum(ordered) / len(ordered) if ordered else None} | found
