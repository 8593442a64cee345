"""Joint pools, split pools and mixes, each searched below the cost of the best so far."""

from collections.abc import Sequence

from meshfit.serving.search.cheapest import cheapest, screened
from meshfit.serving.search.family import Family
from meshfit.serving.search.judge import Judge
from meshfit.serving.search.mixed import cheapest_mixed
from meshfit.serving.search.order import NO_BAR, Order, or_equal, size
from meshfit.serving.search.owned import Owned
from meshfit.serving.search.problem import Problem
from meshfit.serving.search.split import cheapest_split

# The effort that each kind of deployment may take, once there is one that meets the target.
_JOINT_EFFORT, _SPLIT_EFFORT, _MIXED_EFFORT = 400_000, 250_000, 100_000
# Where joint pools take more than this many times their guess, prompts probably stall the outputs.
_STALLED = 2
_JOINT = "Trying joint pools"


def winners(problem: Problem, families: Sequence[Family], judge: Judge) -> list[Order]:
    """The best comes last. A joint pool wins a tie."""
    joints, effort = families if problem.pins.pools != "split" else [], problem.effort
    effort.allow(_JOINT_EFFORT, needed=True)
    likely = screened(joints, NO_BAR, _JOINT, _STALLED)
    if likely is None and (split := _split(problem, families, judge, None)):
        effort.allow(_JOINT_EFFORT)
        joint = cheapest(joints, judge, or_equal(split.cost), _JOINT)
        return list(filter(None, (split, joint, _mixed(problem, families, judge, joint or split))))
    if likely is None:
        effort.allow(_JOINT_EFFORT, needed=True)
        likely = screened(joints, NO_BAR, _JOINT)
    # The joint pool is played whole only if nothing beats it, since that is most of the work.
    if cheaper := _cheaper(problem, families, judge, likely):
        return cheaper
    judge.hasty = False
    if likely is None or not judge.confirm(likely).missed:
        return [likely] if likely else []
    effort.allow(_JOINT_EFFORT, needed=True)
    joint = cheapest(joints, judge, NO_BAR, _JOINT)
    if joint is None or size(joint.cost) > size(likely.cost):
        cheaper = _cheaper(problem, families, judge, joint)
    return [joint, *cheaper] if joint else cheaper


def _cheaper(
    problem: Problem, families: Sequence[Family], judge: Judge, joint: Order | None
) -> list[Order]:
    split = _split(problem, families, judge, joint)
    return list(filter(None, (split, _mixed(problem, families, judge, split or joint))))


def _split(
    problem: Problem, families: Sequence[Family], judge: Judge, best: Order | None
) -> Order | None:
    if problem.pins.replicas or problem.pins.pools == "joint":
        return None
    _begin(problem, judge, best, _SPLIT_EFFORT)
    designs = [family.design for family in families]
    return cheapest_split(designs, judge, best.cost if best else NO_BAR)


def _mixed(
    problem: Problem, families: Sequence[Family], judge: Judge, best: Order | None
) -> Order | None:
    several = len({stock.device.id for stock in problem.supply.stocks}) > 1
    # Replicas of two sizes can use the last devices of a cluster that is only just large enough.
    cramped = isinstance(problem.supply, Owned) and best is None
    if problem.pins.replicas or problem.pins.pools == "split" or not (several or cramped):
        return None
    _begin(problem, judge, best, _MIXED_EFFORT)
    return cheapest_mixed(problem, families, judge, best.cost if best else NO_BAR)


def _begin(problem: Problem, judge: Judge, best: Order | None, allowance: float) -> None:
    judge.hasty = best is not None and not problem.effort.exhaustive
    problem.effort.allow(allowance, needed=best is None)
