"""How much more traffic a deployment takes before it misses the target."""

import bisect
import math
from collections.abc import Callable

from meshfit.serving.outcome import Outcome, percentile
from meshfit.serving.search.bounds import bearable_rate
from meshfit.serving.search.mixed import dealt
from meshfit.serving.search.order import Order
from meshfit.serving.search.rehearsal import Rehearsal, effort_of, share_beyond, strain_of
from meshfit.serving.search.workload import Workload
from meshfit.serving.study import Offer

_SLICES, _FIRST_SPEED, _PRECISION = 3, 1.3, 1.1
# A speed that the whole trace refutes is given up, with this much of the gain that is left.
_RETREAT = 0.7
_LEAST_GAIN = 0.005
# Beyond this share of what replicas can bear, a queue outlasts a slice. Below it, slices are held
# against the whole trace only if that takes little effort.
_HEAVY_LOAD, _LIGHT_EFFORT = 0.6, 10_000

# What `strain_of` gives, when requests come so many times as often.
Strain = Callable[[float], float]


def headroom(order: Order, offer: Offer, budget: float = 0.0) -> float | None:
    """As a share of the rate. None if the trace has no rate.

    It is found on slices, and held against the whole trace while the effort is within `budget`.
    """
    problem, workload = order.problem, order.problem.workload
    if not workload.rate:
        return None
    rehearsal = Rehearsal(order, offer.plan, workload)
    now = strain_of(offer.outcome, workload.target)
    exact: dict[float, float] = {}

    def whole(speed: float) -> float:
        if speed not in exact:
            exact[speed] = strain_of(rehearsal.whole(speed), workload.target)
        return exact[speed]

    strain = _on_slices(rehearsal, offer.outcome, workload) if rehearsal.saves else whole
    bearable = bearable_speed(order)
    speed = _limit(strain, now, bearable)
    each = effort_of(order, workload.trace)
    doubtful = each < _LIGHT_EFFORT or speed > _HEAVY_LOAD * bearable
    spare = budget - each if doubtful else 0
    while speed > 1 + _LEAST_GAIN and problem.effort.spent < spare and whole(speed) > 1:
        speed = _between((1.0, now), (speed, whole(speed))) ** _RETREAT
    return speed - 1 if speed > 1 + _LEAST_GAIN else 0.0


def _limit(strain: Strain, now: float, most: float) -> float:
    low, high = (1.0, now), None
    # Far within the target, all that the replicas can bear is likely to pass.
    speed = most if now < 0.1 else min(most, _FIRST_SPEED)
    while low[0] < most and (not high or high[0] / low[0] > _PRECISION):
        if (found := strain(speed)) <= 1:
            low = speed, found
        else:
            high = speed, found
        speed = math.sqrt(low[0] * high[0]) if high else min(most, speed**2)
    return _between(low, high) if high else low[0]


def _between(low: tuple[float, float], high: tuple[float, float]) -> float:
    """Where a straight line reaches the target. Latency curves upwards, so this errs low."""
    return low[0] + (high[0] - low[0]) * max(0.0, 1 - low[1]) / (high[1] - low[1])


def _on_slices(rehearsal: Rehearsal, outcome: Outcome, workload: Workload) -> Strain:
    """The slices nearest the percentile stand for the trace, each latency at its rank in them."""
    target, place = workload.target, {request: i for i, request in enumerate(outcome.served)}
    marks_ms = [ms or 0.0 for ms in outcome.at_percentile_ms(target.percentile)]

    def remoteness(requests: list[int]) -> float:
        times = ([each[place[i]] for i in requests] for each in (outcome.ttft_s, outcome.tpot_s))
        return sum(abs(share - 0.5) for share in map(share_beyond, times, marks_ms))

    chosen = sorted(workload.slices, key=remoteness)[:_SLICES]

    def latencies_ms(speed: float) -> list[list[float]]:
        parts = [rehearsal.part(requests, speed) for requests in chosen]
        both = [t for p in parts for t in p.ttft_s], [t for p in parts for t in p.tpot_s]
        return [sorted(1e3 * t for t in times if t is not None) or [0.0] for times in both]

    pairs = zip(latencies_ms(1.0), marks_ms, strict=True)
    ranks = [100 * bisect.bisect(times, mark) / len(times) for times, mark in pairs]

    def strain(speed: float) -> float:
        ttft_ms, tpot_ms = map(percentile, latencies_ms(speed), ranks)
        return max(ttft_ms / target.ttft_ms, tpot_ms / target.tpot_ms)

    return strain


def bearable_speed(order: Order, paced: bool = True) -> float:
    """The multiple of the mean rate at which some pool stops keeping up."""
    workload = order.problem.workload
    pools = dealt(workload, order.routes) if order.routes else [None] * len(order.parts)
    speeds = []
    for part, requests in zip(order.parts, pools, strict=True):
        demand = workload.demand(requests) if requests else None
        share = len(requests) / len(workload.servable) if requests else 1.0
        each = bearable_rate(part.replica, workload, part.role, paced, demand)
        speeds.append(part.replicas * each / (workload.rate * share))
    return min(speeds)
