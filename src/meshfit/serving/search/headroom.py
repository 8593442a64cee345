"""How much more traffic a deployment takes before it misses the target."""

import math

from meshfit.serving.search.bounds import bearable_rate
from meshfit.serving.search.judge import Judge
from meshfit.serving.search.mixed import dealt
from meshfit.serving.search.order import Order

_PRECISION = 1.04
# Slices are a sample, so a speed passes on them only with this share of the allowed misses.
_SAFE_EXCESS = 0.75
_RETREAT, _TRIES = 0.6, 3


def headroom(order: Order, confirmed: bool) -> float | None:
    """As a share of the rate. None if the trace has no rate.

    If `confirmed`, the whole trace has met the target at that much more. Otherwise slices have.
    """
    workload, profile = order.problem.workload, order.problem.profile
    if not workload.rate:
        return None
    low, high = 1.0, bearable_speed(order)
    speed, passed = high, None
    while high / low > _PRECISION:
        judge = Judge(workload, profile, speed)
        verdict = judge.screen(order)
        if verdict.missed or (not verdict.offer and verdict.excess > _SAFE_EXCESS):
            high = speed
        else:
            low, passed = speed, judge
        speed = math.sqrt(low * high)
    if not (confirmed and passed):
        return low - 1
    for _ in range(_TRIES):
        if not passed.confirm(order).missed:
            return low - 1
        low **= _RETREAT
        passed = Judge(workload, profile, low)
    return 0.0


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
