"""What the cost model says of each run, beside what was measured."""

from collections.abc import Sequence
from typing import NamedTuple

from meshfit.calibration.resolve import Resolver
from meshfit.calibration.runs import BadRow, Run
from meshfit.cost.profile import Profile
from meshfit.errors import MeshfitError
from meshfit.training.price.prediction import Prediction, predict


class Forecast(NamedTuple):
    run: Run
    prediction: Prediction

    @property
    def fits(self) -> bool:
        return self.prediction.tightest.excess_gib <= 0

    @property
    def memory_gib(self) -> float:
        """The fullest rank's, of the kind that the run names."""
        memories = [rank.memory for rank in self.prediction.stage_memory]
        kind = {"device": "total"}.get(self.run.settings.memory_kind, self.run.settings.memory_kind)
        most_gib: float = max(getattr(memory, f"{kind}_gib") for memory in memories)
        return most_gib

    @property
    def step_error(self) -> float | None:
        """Predicted over measured, less 1."""
        measured_s = self.run.measured.step_s
        return self.prediction.step_s / measured_s - 1 if measured_s else None

    @property
    def memory_error(self) -> float | None:
        measured_gib = self.run.measured.peak_memory_gib
        return self.memory_gib / measured_gib - 1 if measured_gib else None

    def under(self, profile: Profile) -> "Forecast":
        """The same plan, priced with another profile."""
        plan, setting = self.prediction.plan, self.prediction.setting
        return Forecast(self.run, predict(plan, setting.changed(own_profile=profile)))


def forecast_all(
    runs: Sequence[Run | BadRow], resolver: Resolver, profile: Profile | None = None
) -> list[Forecast | BadRow]:
    """A run that cannot be priced gets its own error, and spoils no other."""
    found: list[Forecast | BadRow] = []
    for run in runs:
        try:
            found.append(
                run if isinstance(run, BadRow) else Forecast(run, resolver.predict(run, profile))
            )
        except MeshfitError as error:
            assert isinstance(run, Run)
            found.append(BadRow(run.id, f"{run.where}: {error}"))
    return found
