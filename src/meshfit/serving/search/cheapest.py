"""Branch and bound over families, in which only a winner is simulated on the whole trace."""

from collections.abc import Sequence

from meshfit.serving.search.family import Family
from meshfit.serving.search.judge import Judge
from meshfit.serving.search.order import Cost, Order, scaled

# Before any deployment has passed, these multiples of the likeliest cost stand in for the bar, so
# that a hopeless design is not tried at every size.
_TRIAL_BARS = (1.3, 2, 4)
_TIE_WATTS = 0.001


def screened(families: Sequence[Family], bar: Cost, doing: str) -> Order | None:
    """The cheapest below `bar` that the judge has nothing against. The likeliest goes first."""
    ranked = sorted(families, key=lambda f: (f.cost(f.guess), f.design.setup.pp, f.guess))
    trials = [scaled(each.cost(each.guess), times) for each in ranked[:1] for times in _TRIAL_BARS]
    bars = [*(trial for trial in trials if trial < bar), bar]
    return next(filter(None, (_below(ranked, each, doing) for each in bars)), None)


def _below(families: Sequence[Family], bar: Cost, doing: str) -> Order | None:
    best = None
    for done, family in enumerate(families):
        problem = family.design.problem
        problem.tell(doing, done, len(families))
        if problem.effort.is_spent():
            break
        # At the same cost, a shorter pipeline is the simpler to run and the quicker.
        shorter = best and family.design.setup.pp < best.parts[-1].design.setup.pp
        if order := family.cheapest_below(
            (bar[0], bar[1], bar[2] + _TIE_WATTS) if shorter else bar
        ):
            best, bar = order, order.cost
    return best


def cheapest(families: Sequence[Family], judge: Judge, bar: Cost, doing: str) -> Order | None:
    """The cheapest below `bar` that meets the target on the whole trace."""
    while (best := screened(families, bar, doing)) and judge.confirm(best).missed:
        pass  # The judge remembers the miss, so the next round goes past it.
    return best
