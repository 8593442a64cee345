"""What a search for a deployment found."""

from typing import NamedTuple

from meshfit.cost.serving_profile import ServingProfile
from meshfit.serving.outcome import Outcome
from meshfit.serving.plan import ServingPlan, Target
from meshfit.serving.search.owned import nodes_usd_per_hour
from meshfit.serving.trace import Trace


class Offer(NamedTuple):
    plan: ServingPlan
    outcome: Outcome  # Of simulating it.
    whole_nodes: bool = False  # Whether idle devices of its nodes are paid for.

    @property
    def usd_per_hour(self) -> float | None:
        if self.whole_nodes:
            return nodes_usd_per_hour(self.plan.cluster, self.plan.ranks)
        return self.plan.usd_per_hour


class Saving(NamedTuple):
    """An estimate of the cheapest plan, on the winner's devices, with a narrower format."""

    flag: str
    usd_per_hour: float | None
    devices: int


class ServingStudy(NamedTuple):
    offers: list[Offer]  # Those that meet the target, cheapest first.
    trace: Trace
    target: Target
    profile: ServingProfile
    # Simulated plans that miss the target, which show what relaxing it would save.
    missed: tuple[Offer, ...] = ()
    # For each offer, the share of the traffic that could be added within the target.
    headroom: tuple[float | None, ...] = ()
    savings: tuple[Saving, ...] = ()
    # Whether the winner meets the target only because the trace ends.
    overloaded: bool = False
    cut_short: bool = False  # Whether some plans were left untried.
