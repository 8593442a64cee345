"""Whether a deployment meets the target: first on slices of the trace, and then on all of it."""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from meshfit.serving.legal import why_not_plan
from meshfit.serving.outcome import Outcome
from meshfit.serving.plan import ServingPlan
from meshfit.serving.search.design import Design
from meshfit.serving.search.order import Cost, Order, Part
from meshfit.serving.search.rehearsal import Rehearsal, effort_of, share_beyond
from meshfit.serving.search.workload import Workload
from meshfit.serving.study import Offer

# The slices that are played, by their place from the busiest to the quietest. Where few requests
# may miss, the busy ones decide.
_PLACES, _TAIL_PLACES = (0, 0.5, 0.85, 0.2, 0.65, 0.35), (0, 0.15, 0.45, 0.05, 0.28, 0.8)
_TAIL_SHARE = 0.05
# In haste, this many slices are enough to show this many times the allowed misses.
_HASTY_SLICES, _HASTY_EXCESS = 3, 2.0
# So many times the allowed misses make a plain pass, and after the usual slices a plain miss.
_PASSING_EXCESS, _PLAIN_EXCESS = 0.5, 1.5
# What is inferred from a sample, and not seen, counts with its odds of a miss divided by this.
_DOUBT = 2.0
# With so many slices, or if it takes the search beyond this effort, a whole run costs too much to
# spend on a likely miss.
_MANY_SLICES, _CAREFUL_EFFORT = 24, 80_000
_FULL_CACHE_SHARE = 0.97
_NO_HELP = 1.05  # A pool that was late is not tried again with up to this many times the replicas.


class Verdict(NamedTuple):
    late: bool = False  # Too many first tokens are, beyond reasonable doubt.
    slow: bool = False  # Likewise the tokens after them.
    excess: float = 0.0  # The likely misses, over those that are allowed.
    cache_full: bool = False
    # The most sequences that a replica ran, if first tokens had time to spare. Otherwise 0.
    spare_batch: float = 0.0
    offer: Offer | None = None  # Once the whole trace has been played.

    @property
    def missed(self) -> bool:
        return self.late or self.slow


class _Sample(NamedTuple):
    shares: tuple[float, float]  # Of the requests, those that were late and those that were slow.
    exact: bool
    cache_full: bool
    spare_batch: float


class Judge:
    """It remembers its verdicts.

    While it is `hasty`, it plays fewer slices, and takes a likely miss for a miss.
    """

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self._verdicts: dict[Order, Verdict] = {}
        self._late_pools: dict[Design, list[Part]] = {}
        self.hasty = False

    @cached_property
    def of_prompts(self) -> "Judge":
        """For the same requests, each ending with its first token."""
        trace = self.workload.trace.take(self.workload.servable)
        return Judge(self.workload.of(replace(trace, output_tokens=[1] * len(trace))))

    def screen(self, order: Order) -> Verdict:
        """A pass is sure only if it comes with an offer."""
        first = order.parts[0]
        judge = self.of_prompts if first.role == "prefill" else self
        if judge.was_late(first):
            return Verdict(late=True, excess=math.inf)
        if order not in self._verdicts:
            plan = order.plan()
            if plan is None or why_not_plan(plan):
                self._verdicts[order] = Verdict(late=True, slow=True, excess=math.inf)
            else:
                self._note(order, self._screen(order, plan))
        return self._verdicts[order]

    def confirm(self, order: Order) -> Verdict:
        """A sure verdict. The whole trace is given up as soon as it cannot pass."""
        if (verdict := self.screen(order)).missed or verdict.offer:
            return verdict
        plan = order.plan()
        assert plan
        found = Rehearsal(order, plan, self.workload).whole_unless_missed()
        if isinstance(found, Outcome):
            self._note(order, self._of_whole(order, _offer(order, plan, found)))
        else:
            self._note(order, verdict._replace(late=found == "late", slow=found == "slow"))
        return self._verdicts[order]

    def _note(self, order: Order, verdict: Verdict) -> None:
        """A prefill pool that no decode pool held up would be late beside any other too."""
        self._verdicts[order], first = verdict, order.parts[0]
        if first.role != "prefill" or verdict.slow or not verdict.late:
            return
        alone = Order((first._replace(role="joint"),), order.routing)
        if not verdict.cache_full or self.of_prompts.confirm(alone).missed:
            self.of_prompts._late_pools.setdefault(first.design, []).append(first)

    def was_late(self, pool: Part) -> bool:
        """Whether it was so as a prefill pool, or the same replicas were under two other limits."""
        earlier = self._late_pools.get(pool.design, ())
        late = {each.replica for each in earlier if pool.replicas <= each.replicas * _NO_HELP}
        return pool.replica in late or len(late) > 1

    def offer(self, order: Order) -> Offer:
        """Played to the end, whether or not it meets the target."""
        if offer := self._verdicts.get(order, Verdict()).offer:
            return offer
        plan = order.plan()
        assert plan
        offer = _offer(order, plan, Rehearsal(order, plan, self.workload).whole())
        self._verdicts[order] = self._of_whole(order, offer)
        return offer

    def nearest_misses(self, bar: Cost, count: int) -> list[Offer]:
        """At each of the highest costs below `bar`, the one that came nearest."""
        nearest: dict[Cost, Order] = {}
        for order, verdict in sorted(self._verdicts.items(), key=lambda pair: pair[1].excess):
            if verdict.missed and verdict.excess < math.inf and order.cost < bar:
                nearest.setdefault(order.cost, order)
        offers = (self.offer(nearest[cost]) for cost in sorted(nearest, reverse=True)[:count])
        return [offer for offer in offers if not offer.outcome.meets(self.workload.target)]

    def _of_whole(self, order: Order, offer: Offer) -> Verdict:
        target = self.workload.target
        ttft_ms, tpot_ms = offer.outcome.at_percentile_ms(target.percentile)
        sample = self._sample(offer.outcome, order.parts[-1].replicas, exact=True)
        return Verdict(
            late=(ttft_ms or 0.0) > target.ttft_ms,
            slow=(tpot_ms or 0.0) > target.tpot_ms,
            excess=max(sample.shares) / self._allowed_share,
            cache_full=sample.cache_full,
            spare_batch=sample.spare_batch,
            offer=offer,
        )

    def _screen(self, order: Order, plan: ServingPlan) -> Verdict:
        workload, slices = self.workload, self.workload.slices
        if not (rehearsal := Rehearsal(order, plan, workload)).saves:
            return self._of_whole(order, _offer(order, plan, rehearsal.whole()))
        allowed = workload.allowed_share * len(workload.servable)
        sure_share = (1.1 * allowed + 2 * math.sqrt(allowed)) / len(workload.servable)
        sure_share = min(sure_share, (1 + workload.allowed_share) / 2)
        places = _TAIL_PLACES if workload.allowed_share <= _TAIL_SHARE else _PLACES
        usual = dict.fromkeys(int(place * len(slices)) for place in places)
        samples: dict[int, _Sample] = {}
        trusting = self._trusts_slices(order)
        gross_excess = _HASTY_EXCESS if self.hasty else 2 * _HASTY_EXCESS
        # To show a likely miss on the busiest quarter is cheaper than to play the whole trace.
        for place in usual | dict.fromkeys(range(len(slices) // 4)):
            outcome = rehearsal.part(slices[place])
            samples[place] = self._sample(outcome, rehearsal.replicas, rehearsal.faithful)
            least = [_least_share(samples, len(slices), kind) for kind in (0, 1)]
            likely = [_likely_share(samples, len(slices), kind) for kind in (0, 1)]
            excess = max(likely) / self._allowed_share
            if max(least) > sure_share or excess <= _PASSING_EXCESS:
                break
            if trusting and len(samples) >= _HASTY_SLICES and excess > gross_excess:
                break
            if len(samples) < len(usual):
                continue
            likely_pass = excess <= 1 if trusting else max(likely) < 1.3 * sure_share
            if likely_pass or self.hasty or (trusting and excess > _PLAIN_EXCESS):
                break
        late, slow = (share > sure_share for share in least)
        if trusting and not (late or slow):
            late, slow = (share > workload.allowed_share for share in likely)
        full = any(sample.cache_full for sample in samples.values())
        return Verdict(late, slow, excess, full, samples[0].spare_batch)

    def _trusts_slices(self, order: Order) -> bool:
        work = order.problem.effort
        costly = work.spent + effort_of(order, self.workload.trace) > _CAREFUL_EFFORT
        many = len(self.workload.slices) >= _MANY_SLICES
        return self.hasty or ((many or costly) and not work.exhaustive)

    def _sample(self, outcome: Outcome, replicas: int, exact: bool) -> _Sample:
        target = self.workload.target
        shares = (
            share_beyond(outcome.ttft_s, target.ttft_ms),
            share_beyond(outcome.tpot_s, target.tpot_ms),
        )
        full = any(moment.cache_share > _FULL_CACHE_SHARE for moment in outcome.moments)
        batch = max(moment.running for moment in outcome.moments) / replicas
        spare = shares[0] <= self.workload.allowed_share / 2
        return _Sample(shares, exact, full or outcome.preemptions > 0, batch * spare)

    @property
    def _allowed_share(self) -> float:
        return max(self.workload.allowed_share, 0.5 / len(self.workload.servable))


def _offer(order: Order, plan: ServingPlan, outcome: Outcome) -> Offer:
    return Offer(plan, outcome, order.problem.supply.whole)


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
        own = share if sample.exact else _doubted(share)
        skipped = place - before - 1
        total += own + skipped * _doubted(lowest)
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
