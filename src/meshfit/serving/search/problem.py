"""Everything that a search is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from meshfit.cost.serving_profile import ServingProfile
from meshfit.serving.plan import Service
from meshfit.serving.search.pins import Pins
from meshfit.serving.search.supply import Supply
from meshfit.serving.search.workload import Workload

# What is being done, and how many of how many parts of it are finished.
Tell = Callable[[str, int, int], None]


@dataclass
class Effort:
    """The simulating so far, in requests and prompts' chunks. A clock would make answers vary."""

    spent: float = 0.0


class Problem(NamedTuple):
    service: Service
    workload: Workload
    supply: Supply
    pins: Pins
    profile: ServingProfile
    effort: Effort
    tell: Tell = lambda *_: None
