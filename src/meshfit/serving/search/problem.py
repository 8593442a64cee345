"""Everything that a search is given."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from meshfit.cost.serving_profile import ServingProfile
from meshfit.serving.plan import Service
from meshfit.serving.search.pins import Pins
from meshfit.serving.search.supply import Supply
from meshfit.serving.search.workload import Workload
from meshfit.serving.simulator.prices import PriceBook

# What is being done, and how many of how many parts of it are finished.
Tell = Callable[[str, int, int], None]


@dataclass
class Effort:
    """The simulating so far, in requests and prompts' chunks. A clock would make answers vary."""

    spent: float = 0.0
    limit: float = math.inf  # Of the part of the search that is under way.
    cut_short: bool = False

    def is_spent(self) -> bool:
        """To be asked before work that is then left undone."""
        self.cut_short |= self.spent > self.limit
        return self.spent > self.limit


class Problem(NamedTuple):
    service: Service
    workload: Workload
    supply: Supply
    pins: Pins
    profile: ServingProfile
    effort: Effort
    book: PriceBook
    tell: Tell = lambda *_: None
