"""A collective's time by size, and the link that explains it."""

import statistics
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from meshfit.hardware.cluster import Link
from meshfit.units import GB
from meshfit.values import Count, Positive, Value

Collective = Literal["all-reduce", "gather", "reduce-scatter", "all-to-all"]

# A message up to this size takes the same time as an empty one.
_SMALL_BYTES = 4096


class Point(Value):
    size_bytes: Count  # Of the whole buffer, as nccl-tests counts it.
    time_s: Positive


class Curve(Value):
    collective: Collective
    ranks: Annotated[Count, Field(ge=2)]
    points: tuple[Point, ...] = Field(min_length=1)

    @property
    def hops(self) -> int:
        """The steps of a ring."""
        return (self.ranks - 1) * (2 if self.collective == "all-reduce" else 1)

    @property
    def largest(self) -> Point:
        return max(self.points, key=lambda point: point.size_bytes)

    @property
    def empty_s(self) -> float | None:
        """None if no small message was timed."""
        small = [point.time_s for point in self.points if point.size_bytes <= _SMALL_BYTES]
        return statistics.median(small) if small else None

    def sent_bytes(self, point: Point) -> float:
        """By each rank."""
        return point.size_bytes * self.hops / self.ranks

    def bus_gb_per_s(self, point: Point) -> float:
        return self.sent_bytes(point) / point.time_s / GB


def fit_link(curves: Sequence[Curve], kind: str, added_byte_s: float = 0.0) -> Link:
    """The line through the curves' small messages and their largest.

    `added_byte_s` is what a reduction takes to add a byte, where that is priced apart.
    """
    sent_bytes = took_s = other_s = 0.0
    for curve in curves:
        sent = curve.sent_bytes(curve.largest)
        sent_bytes += sent
        took_s += curve.largest.time_s
        added = {"reduce-scatter": sent, "all-reduce": sent / 2}.get(curve.collective, 0.0)
        other_s += (curve.empty_s or 0.0) + added * added_byte_s
    hops = [curve.empty_s / curve.hops for curve in curves if curve.empty_s]
    return Link(
        kind=kind,
        gb_per_s=sent_bytes / max(took_s - other_s, took_s / 2) / GB,
        latency_s=statistics.fmean(hops) if hops else None,
        measured=True,
    )
