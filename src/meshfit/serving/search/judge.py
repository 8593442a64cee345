"""Whether a deployment meets the target: first on slices of the trace, and then on all of it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from meshfit.cost.serving_profile import ServingProfile
from meshfit.serving.legal import why_not_plan
from meshfit.serving.outcome import Outcome
from meshfit.serving.plan import ServingPlan
from meshfit.serving.search.order import Order
from meshfit.serving.search.workload import Workload
from meshfit.serving.simulator.run import simulate
from meshfit.serving.study import Offer
from meshfit.serving.trace import Trace

# The slices that are played, by their place from the busiest to the quietest.
_PLACES = (0.0, 0.5, 0.2, 0.85, 0.07, 0.33)
# What is inferred from a sample, and not seen, counts with its odds of a miss divided by this.
_DOUBT = 2.0
_THINNED_REQUESTS, _THINNED_REPLICAS, _THINNED_LOAD = 600, 3, 0.96
_FULL_CACHE_SHARE = 0.97


class Verdict(NamedTuple):
    late: bool = False  # Too many first tokens are, beyond reasonable doubt.
    slow: bool = False  # Likewise the tokens after them.
    excess: float = 0.0  # The likely misses, over those that are allowed.
    cache_full: bool = False
    offer: Offer | None = None  # Once the whole trace has been played.

    @property
    def missed(self) -> bool:
        return self.late or self.slow


class _Sample(NamedTuple):
    shares: tuple[float, float]  # Of the requests, those that were late and those that were slow.
    exact: bool
    cache_full: bool


class Judge:
    """It remembers its verdicts. With a `speed`, the requests come that many times as often."""

    def __init__(self, workload: Workload, profile: ServingProfile, speed: float = 1.0) -> None:
        self._workload, self._profile, self._speed = workload, profile, speed
        self._verdicts: dict[Order, Verdict] = {}

    @property
    def offers(self) -> list[Offer]:
        return [verdict.offer for verdict in self._verdicts.values() if verdict.offer]

    def screen(self, order: Order) -> Verdict:
        """A miss is all but sure. A pass is sure only if it comes with an offer."""
        if order not in self._verdicts:
            plan = order.plan()
            if plan is None or why_not_plan(plan):
                self._verdicts[order] = Verdict(late=True, slow=True, excess=math.inf)
            else:
                self._verdicts[order] = self._screen(order, plan)
        return self._verdicts[order]

    def confirm(self, order: Order) -> Verdict:
        if not self._verdicts.get(order, Verdict()).offer:
            plan = order.plan()
            assert plan
            self._verdicts[order] = self._whole(plan)
        return self._verdicts[order]

    def _whole(self, plan: ServingPlan) -> Verdict:
        workload, target = self._workload, self._workload.target
        outcome = self._play(plan, workload.trace)
        ttft_ms, tpot_ms = outcome.at_percentile_ms(target.percentile)
        sample = self._sample(outcome, exact=True)
        return Verdict(
            late=(ttft_ms or 0.0) > target.ttft_ms,
            slow=(tpot_ms or 0.0) > target.tpot_ms,
            excess=max(sample.shares) / self._allowed_share,
            cache_full=sample.cache_full,
            offer=Offer(plan, outcome),
        )

    def _screen(self, order: Order, plan: ServingPlan) -> Verdict:
        workload, slices = self._workload, self._workload.slices
        smaller, kept = self._thinned(order, len(slices[0]))
        if len(slices) < 3 and kept == 1:
            return self._whole(plan)
        plan = smaller.plan() or plan
        # A slice's prompts find no prefixes from before it.
        exact = kept == 1 and workload.trace.prefixes is None
        allowed = workload.allowed_share * len(workload.servable)
        sure_share = (1.1 * allowed + 2 * math.sqrt(allowed)) / len(workload.servable)
        sure_share = min(sure_share, (1 + workload.allowed_share) / 2)
        samples: dict[int, _Sample] = {}
        for place in dict.fromkeys(int(place * len(slices)) for place in _PLACES):
            requests = slices[place]
            picked = [requests[int(i / kept)] for i in range(int(len(requests) * kept))]
            samples[place] = self._sample(self._play(plan, workload.trace.take(picked)), exact)
            least = [_least_share(samples, len(slices), kind) for kind in (0, 1)]
            likely = max(_likely_share(samples, len(slices), kind) for kind in (0, 1))
            if max(least) > sure_share or likely <= workload.allowed_share / 2:
                break
        return Verdict(
            late=least[0] > sure_share,
            slow=least[1] > sure_share,
            excess=likely / self._allowed_share,
            cache_full=any(sample.cache_full for sample in samples.values()),
        )

    def _thinned(self, order: Order, requests: int) -> tuple[Order, float]:
        """Fewer replicas, and the share of the requests that loads each a little less."""
        fewest = min(part.replicas for part in order.parts)
        share = max(_THINNED_REQUESTS / requests, _THINNED_REPLICAS / fewest)
        if share > 0.6 or self._workload.trace.prefixes:
            return order, 1.0
        parts = [part._replace(replicas=math.ceil(part.replicas * share)) for part in order.parts]
        kept = min(new.replicas / old.replicas for new, old in zip(parts, order.parts, strict=True))
        return order._replace(parts=tuple(parts)), kept * _THINNED_LOAD

    def _play(self, plan: ServingPlan, trace: Trace) -> Outcome:
        if self._speed != 1 and trace.rate:
            trace = trace.at_rate(trace.rate * self._speed)
        return simulate(plan, trace, self._profile)

    def _sample(self, outcome: Outcome, exact: bool) -> _Sample:
        target = self._workload.target
        shares = _beyond(outcome.ttft_s, target.ttft_ms), _beyond(outcome.tpot_s, target.tpot_ms)
        full = any(moment.cache_share > _FULL_CACHE_SHARE for moment in outcome.moments)
        return _Sample(shares, exact, full or outcome.preemptions > 0)

    @property
    def _allowed_share(self) -> float:
        return max(self._workload.allowed_share, 0.5 / len(self._workload.servable))


def _beyond(seconds: Sequence[float | None], limit_ms: float) -> float:
    times = [each for each in seconds if each is not None]
    return sum(1e3 * each > limit_ms for each in times) / max(1, len(times))


def _doubted(share: float) -> float:
    return share / (share + _DOUBT * (1 - share))


def _least_share(samples: dict[int, _Sample], slices: int, kind: int) -> float:
    """Of all requests. A slice misses at least as often as the quieter one that was played next.

    One burst can mark a whole slice, so no slice stands for others beyond what busier ones show.
    """
    total, lowest, before = 0.0, 1.0, -1
    for place, sample in sorted(samples.items()):
        share = sample.shares[kind]
        lowest = min(lowest, share)
        total += (share if sample.exact else _doubted(share)) + (place - before - 1) * _doubted(
            lowest
        )
        before = place
    return total / slices


def _likely_share(samples: dict[int, _Sample], slices: int, kind: int) -> float:
    """Between the slices that were played, and after the last of them as in that one."""
    places = sorted(samples)
    shares = [samples[place].shares[kind] for place in places]
    total = sum(shares) + (slices - 1 - places[-1]) * shares[-1]
    for i in range(len(places) - 1):
        total += (places[i + 1] - places[i] - 1) * (shares[i] + shares[i + 1]) / 2
    return total / slices
