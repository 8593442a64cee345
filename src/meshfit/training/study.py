"""All that `meshfit plan train` finds out."""

from typing import NamedTuple

from meshfit.training.outlook import Budget
from meshfit.training.prediction import Prediction
from meshfit.training.scaling import Scaling
from meshfit.training.waste import Waste


class Study(NamedTuple):
    ranked: list[Prediction]  # Best first.
    proven: bool  # Whether the search ruled every other plan out.
    waste: list[Waste]
    budget: Budget | None = None
    scaling: Scaling | None = None
