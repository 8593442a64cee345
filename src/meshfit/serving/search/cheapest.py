"""Branch and bound over families, in which only a winner is simulated on the whole trace."""

from collections.abc import Sequence

from meshfit.serving.search.family import Family
from meshfit.serving.search.judge import Judge
from meshfit.serving.search.order import Cost, Order


def screened(families: Sequence[Family], bar: Cost, doing: str) -> Order | None:
    """The cheapest below `bar` that the judge has nothing against. The likeliest goes first."""
    best = None
    for done, family in enumerate(sorted(families, key=lambda each: each.cost(each.guess))):
        family.design.problem.tell(doing, done, len(families))
        if order := family.cheapest_below(bar):
            best, bar = order, order.cost
    return best


def cheapest(families: Sequence[Family], judge: Judge, bar: Cost, doing: str) -> Order | None:
    """The cheapest below `bar` that meets the target on the whole trace."""
    while (best := screened(families, bar, doing)) and judge.confirm(best).missed:
        pass  # The judge remembers the miss, so the next round goes past it.
    return best
