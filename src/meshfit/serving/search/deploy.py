"""The whole search: the winner, the runners-up, and what to say of them."""

import math
from collections.abc import Sequence

from meshfit.serving.engine import LLAMA_CPP
from meshfit.serving.search.cheapest import cheapest
from meshfit.serving.search.family import Family
from meshfit.serving.search.headroom import bearable_speed, headroom
from meshfit.serving.search.judge import Judge
from meshfit.serving.search.nearest import last_resort
from meshfit.serving.search.no_fit import no_fit, offloads
from meshfit.serving.search.order import NO_BAR, Order
from meshfit.serving.search.owned import Owned
from meshfit.serving.search.problem import Problem
from meshfit.serving.search.rehearsal import effort_of
from meshfit.serving.search.savings import savings
from meshfit.serving.search.space import Space
from meshfit.serving.search.winners import winners
from meshfit.serving.study import Offer, ServingStudy

# A paged cache costs nothing for a longer context, and real traffic outgrows any sample of it.
# llama.cpp gives each sequence its own.
_ROOMY_CONTEXT, _LLAMA_CPP_CONTEXT = 16384, 4096
# Unless a number of plans is asked for, what is not needed to find the winner stops at this effort:
# with one type of device, and with several.
_USUAL_TOP, _EFFORT_FOR_ONE, _EFFORT_FOR_SEVERAL = 3, 60_000, 120_000


def search(
    problem: Problem, top: int | None = None, context_pinned: bool = False, misses: int = 0
) -> ServingStudy:
    """Raises MeshfitError if a pin cannot be met, and NoFitError if nothing fits or is in time.

    Up to `misses` cheaper plans that miss the target are simulated too.
    """
    problem, space = _starting(problem)
    workload = problem.workload
    judge = Judge(workload)
    families = [Family(design, workload, judge) for design in space.designs]
    orders = winners(problem, families, judge) or [last_resort(problem, families, judge)]
    cut_short = problem.effort.cut_short  # Of the search for the winner alone.
    several = len(set(map(_devices, families))) > 1
    budget: float = _EFFORT_FOR_SEVERAL if several else _EFFORT_FOR_ONE
    if top or problem.effort.exhaustive:
        budget = math.inf
    best, top = orders[-1], top or _USUAL_TOP
    # What one more plan costs: a whole simulation, and as much again for slices.
    one_more = 2 * effort_of(best, workload.trace)
    problem.tell("Finding the headroom", 0, 1)
    spare = {best: headroom(best, judge.offer(best), budget)}
    judge.hasty = True
    problem.effort.allow(budget - one_more / 2 - problem.effort.spent)
    while len(orders) < top and problem.effort.spent + one_more < budget:
        if (order := _runner_up(orders, families, judge, several)) is None:
            break
        orders.append(order)
    orders = sorted(orders, key=lambda order: (order.cost, len(order.parts)))[:top]
    spare |= {each: headroom(each, judge.offer(each)) for each in orders if each is not best}
    offers = [judge.offer(each) for each in orders]
    if not context_pinned:
        offers = list(map(_with_roomy_context, offers, orders))
    return ServingStudy(
        offers,
        workload.trace,
        workload.target,
        problem.profile,
        missed=tuple(judge.nearest_misses(best.cost, misses)),
        headroom=tuple(spare[order] for order in orders),
        savings=() if problem.pins.replicas else tuple(savings(orders[0], space.designs)),
        cut_short=cut_short,
        overloaded=bool(workload.rate) and bearable_speed(orders[0], paced=False) < 1,
    )


def _starting(problem: Problem) -> tuple[Problem, Space]:
    """Where nothing fits the user's own devices, their host memory may hold the rest."""
    if (space := Space(problem)).designs:
        return problem, space
    known = all(stock.host_memory_gib for stock in problem.supply.stocks)
    if isinstance(problem.supply, Owned) and known and not problem.pins.offload:
        # A shorter context is the better way out, where the weights themselves fit.
        weights_fit = any(d.leanest.longest_context for d in space.too_small if not d.why_not)
        for offload in () if weights_fit else offloads(problem):
            offloading = problem._replace(pins=problem.pins.replace(offload=offload))
            if (offloaded := Space(offloading)).designs:
                return offloading, offloaded
    raise no_fit(problem, space)


def _runner_up(
    orders: Sequence[Order], families: Sequence[Family], judge: Judge, several: bool
) -> Order | None:
    """A joint pool on other devices, or if there are not `several` types, of other widths."""
    if orders[0].problem.pins.pools == "split":
        return None
    kind = _devices if several else _widths
    shown = [order.parts[0].design for order in orders if len(order.parts) == 1]
    taken = {kind(family) for family in families if family.design in shown}
    rest = [family for family in families if kind(family) not in taken]
    return cheapest(rest, judge, NO_BAR, "Finding other plans")


def _devices(family: Family) -> object:
    return family.design.device_ids


def _widths(family: Family) -> object:
    setup = family.design.setup
    return setup.tp, setup.pp, setup.ep, setup.attention_dp


def _with_roomy_context(offer: Offer, order: Order) -> Offer:
    """The next power of two, as far as the caches hold it. No time depends on it."""
    service = offer.plan.service
    least = _LLAMA_CPP_CONTEXT if service.engine == LLAMA_CPP else _ROOMY_CONTEXT
    wanted = max(least, 1 << (service.context - 1).bit_length())
    held = min(part.replica.longest_context for part in order.parts)
    context = min(wanted, held if held == service.model.context else held // 256 * 256)
    service = service.replace(context=max(context, service.context))
    return offer._replace(plan=offer.plan.replace(service=service))
