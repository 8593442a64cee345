"""When no deployment meets the target: the one that comes nearest, and a target that it meets."""

import math
from collections.abc import Sequence

from meshfit.errors import NoFitError
from meshfit.serving.outcome import Outcome
from meshfit.serving.plan import Target
from meshfit.serving.price.replica import Replica
from meshfit.serving.search.bounds import mean_need
from meshfit.serving.search.design import is_cramped
from meshfit.serving.search.estimate import capacity, lone_tpot_s, lone_ttft_s
from meshfit.serving.search.family import Family
from meshfit.serving.search.headroom import bearable_speed
from meshfit.serving.search.judge import Judge
from meshfit.serving.search.no_fit import describe
from meshfit.serving.search.order import Order
from meshfit.serving.search.owned import Owned
from meshfit.serving.search.problem import Problem
from meshfit.serving.search.rehearsal import Rehearsal, strain_of
from meshfit.serving.search.savings import narrower
from meshfit.serving.search.workload import Workload
from meshfit.serving.study import Offer
from meshfit.units import plural

_SIMULATED, _SHORT_STEP, _LONG_STEP = 2, 512, 8192
# Beyond this share of their capacity replicas are overloaded, and at this share they are at ease.
_FULL_LOAD, _EASY_LOAD = 0.95, 0.6
_MARGIN = 1.03
_MOST_MEMORY_SHARE = 0.98


def last_resort(problem: Problem, families: Sequence[Family], judge: Judge) -> Order:
    """The quickest deployment there is. Unless it meets the target after all, NoFitError."""
    workload, pins = problem.workload, problem.pins
    if not (able := [family for family in families if family.most]):
        roomiest = max((family.design for family in families), key=lambda design: design.most)
        raise NoFitError(
            f"--replicas {pins.replicas} is more than there is room for, at {describe(roomiest)} "
            f"each. Use --replicas {roomiest.most}, or add devices."
        )
    problem.tell("Finding the nearest miss", 0, 1)
    order = _quickest(able, workload, judge)
    offer, target = judge.offer(order), workload.target
    [part] = order.parts
    if offer.outcome.meets(target) and not (workload.sustained and bearable_speed(order) < 1):
        if pins.pools != "split":
            return order
        raise NoFitError(
            "No pair of a prefill pool and a decode pool meets the target here, but a joint pool "
            "does. Leave out --pools split."
        )
    setup = part.replica.setup
    sentences = [
        f"No plan meets {target.ttft_ms:,.12g} ms to the first token and {target.tpot_ms:,.12g} ms "
        f"per output token at p{target.percentile:g}.",
        f"The best that can be had is {_figures(offer.outcome, target)}, with "
        f"{plural(part.replicas, 'replica')} of {describe(part.design)} (tp {setup.tp}, "
        f"pp {setup.pp}).",
        _way_out(order, offer),
    ]
    if offer.outcome.preemptions or is_cramped(part.replica):
        sentences.insert(2, _cramped(problem, part.replica))
    others = [f"leave out {' '.join(pins.flags.values())}"] if pins.flags else []
    if isinstance(problem.supply, Owned):
        others.append("leave out --cluster to search the catalogue")
    raise NoFitError(" ".join(sentences) + (f" Or {', or '.join(others)}." if others else ""))


def _cramped(problem: Problem, replica: Replica) -> str:
    flags = [flag for flag, _ in narrower(problem.service)]
    if replica.setup.memory_share < _MOST_MEMORY_SHARE:
        flags.append(f"--memory-share {_MOST_MEMORY_SHARE}")
    more = f" There would be more room with {' or '.join(flags)}." if flags else ""
    return f"Its cache holds only {replica.cache.tokens:,} tokens.{more}"


def _quickest(families: Sequence[Family], workload: Workload, judge: Judge) -> Order:
    """The likeliest few with every replica, and the best of them with other limits too."""
    target = workload.target

    def strain(order: Order) -> float:
        return strain_of(judge.offer(order).outcome, target)

    ranked = sorted(families, key=lambda each: (_rough_miss(each, workload), each.cost(each.most)))
    orders = {family.order(family.usual, family.most): family for family in ranked[:_SIMULATED]}
    family = orders[best := min(orders, key=strain)]
    ttft_ms, tpot_ms = judge.offer(best).outcome.at_percentile_ms(target.percentile)
    late = (ttft_ms or 0) / target.ttft_ms > (tpot_ms or 0) / target.tpot_ms
    tokens = _LONG_STEP if late else _SHORT_STEP
    if tokens in family.design.ladder and (replica := family.design.tuned(tokens)):
        return min(best, family.order(replica, family.most), key=strain)
    return best


def _rough_miss(family: Family, workload: Workload) -> float:
    """A lone request's, stretched as a queue's would be by the load."""
    replica, target = family.usual, workload.target
    ttft = lone_ttft_s(replica, workload.long_prompt) / target.ttft_ms
    tpot = lone_tpot_s(replica, workload.long_context or 1) / target.tpot_ms
    load = mean_need(replica, workload, "joint") / family.most
    return 1e6 * load if load > _FULL_LOAD else 1e3 * max(ttft, tpot) / (1 - load)


def _figures(outcome: Outcome, target: Target) -> str:
    ttft_ms, tpot_ms = outcome.at_percentile_ms(target.percentile)
    per_token = f" and {tpot_ms:,.1f} ms per output token" if tpot_ms else ""
    return f"{ttft_ms:,.1f} ms to the first token{per_token}"


def _way_out(order: Order, offer: Offer) -> str:
    workload, [part] = order.problem.workload, order.parts
    load = mean_need(part.replica, workload, "joint") / part.replicas
    if load <= _FULL_LOAD or not (rate := workload.trace.rate):
        return f"It passes with {_flags(order, offer.outcome, workload.rate)}."
    easy = float(f"{rate * _EASY_LOAD / load:.2g}")
    outcome = Rehearsal(order, offer.plan, workload).whole(easy / rate)
    return (
        f"It keeps up with at most {rate / load:,.3g} requests a second, not {rate:,.3g}, so its "
        f"queue grows for as long as the traffic lasts. It passes with --rate {easy:g} --requests "
        f"{len(workload.trace)} {_flags(order, outcome, workload.rate * easy / rate)}."
    )


def _flags(order: Order, outcome: Outcome, rate: float) -> str:
    workload, [part] = order.problem.workload, order.parts
    target = workload.target
    ttft_ms, tpot_ms = (each or 0.0 for each in outcome.at_percentile_ms(target.percentile))
    # A short trace may end before the batches have reached their steady size.
    while workload.sustained and workload.mean.decodes > 0:
        if part.replicas * capacity(part.replica, workload.mean, tpot_ms / 1e3).rate >= rate:
            break
        tpot_ms *= _MARGIN
    ttft_ms = target.ttft_ms if ttft_ms <= target.ttft_ms else _rounded_up(ttft_ms)
    tpot_ms = target.tpot_ms if tpot_ms <= target.tpot_ms else _rounded_up(tpot_ms)
    joint = " --pools joint" * (order.problem.pins.pools == "split")
    return f"--ttft-ms {ttft_ms:.12g} --tpot-ms {tpot_ms:.12g}{joint}"


def _rounded_up(value: float) -> float:
    """To two digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return math.ceil(value * _MARGIN / unit) * unit
