"""Simulations of parts of a trace, which cost a fraction of the whole."""

import math
from collections.abc import Sequence

from meshfit.serving.outcome import Outcome
from meshfit.serving.plan import ServingPlan, Target
from meshfit.serving.search.order import Order
from meshfit.serving.search.workload import Workload
from meshfit.serving.simulator.run import simulate, simulate_or_give_up
from meshfit.serving.trace import Trace

# Many replicas are stood in for by a few, with enough of a slice's requests to load them a little
# less, since few replicas share a burst out worse.
_THINNED_REQUESTS, _THINNED_REPLICAS, _THINNED_LOAD, _WORTH_THINNING = 600, 3, 0.96, 0.6


class Rehearsal:
    def __init__(self, order: Order, plan: ServingPlan, workload: Workload) -> None:
        self._problem, self._plan, self._workload = order.problem, plan, workload
        self._small, self._kept = plan, 1.0
        fewest = min(part.replicas for part in order.parts)
        share = max(_THINNED_REQUESTS / len(workload.slices[0]), _THINNED_REPLICAS / fewest)
        # Leaving requests out would also leave out the prefixes that others find.
        if share <= _WORTH_THINNING and not workload.trace.prefixes:
            parts = [p._replace(replicas=math.ceil(p.replicas * share)) for p in order.parts]
            pairs = zip(parts, order.parts, strict=True)
            self._kept = _THINNED_LOAD * min(new.replicas / old.replicas for new, old in pairs)
            self._small = order._replace(parts=tuple(parts)).plan() or plan

    @property
    def saves(self) -> bool:
        """Whether slices are worth playing instead of the whole."""
        return len(self._workload.slices) >= 3 or self._kept < 1

    @property
    def faithful(self) -> bool:
        """Whether a request does no worse in a slice than in the whole trace, but by chance."""
        return self._kept == 1 and not self._workload.trace.prefixes

    @property
    def replicas(self) -> int:
        """Those that decode a slice."""
        return len(self._small.pools[-1].replicas)

    def part(self, requests: Sequence[int], speed: float = 1.0) -> Outcome:
        picked = [requests[int(i / self._kept)] for i in range(int(len(requests) * self._kept))]
        return self._play(self._small, self._workload.trace.take(picked), speed)

    def whole(self, speed: float = 1.0) -> Outcome:
        """With a `speed`, the requests come that many times as often."""
        return self._play(self._plan, self._workload.trace, speed)

    def whole_unless_missed(self) -> Outcome | None:
        self._problem.effort.spent += effort(self._plan, self._workload.trace)
        return simulate_or_give_up(self._plan, self._workload.trace, self._problem.profile)

    def _play(self, plan: ServingPlan, trace: Trace, speed: float) -> Outcome:
        if speed != 1 and trace.rate:
            trace = trace.at_rate(trace.rate * speed)
        self._problem.effort.spent += effort(plan, trace)
        return simulate(plan, trace, self._problem.profile)


def effort(plan: ServingPlan, trace: Trace) -> float:
    """A pipeline's stages are each priced, which takes longer."""
    setup = plan.pools[0].setup
    return len(trace) + sum(trace.input_tokens) / setup.batch_tokens * (3 + setup.pp) / 4


def share_beyond(seconds: Sequence[float | None], limit_ms: float) -> float:
    times = [each for each in seconds if each is not None]
    return sum(1e3 * each > limit_ms for each in times) / max(1, len(times))


def strain_of(outcome: Outcome, target: Target) -> float:
    """The worse of the two latencies, over its target."""
    ttft_ms, tpot_ms = outcome.at_percentile_ms(target.percentile)
    return max((ttft_ms or 0) / target.ttft_ms, (tpot_ms or 0) / target.tpot_ms)
