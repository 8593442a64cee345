"""What fits and scores need of a prediction beside its run, for training and serving alike."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from meshfit.calibration.rows import Run
from meshfit.errors import did_you_mean, nearest
from meshfit.model.architecture import Architecture


class Traits(NamedTuple):
    """What decides which of a profile's factors a run has."""

    engine: str
    known_engine: bool
    lender: str | None  # The engine whose factors it borrows, while it has none.
    year: int | None
    generation: str


class Forecast(Protocol):
    @property
    def run(self) -> Run[Any, Any]: ...

    @property
    def traits(self) -> Traits: ...

    @property
    def model(self) -> Architecture: ...

    @property
    def time_error(self) -> float | None:
        """Predicted over measured, less 1, of the time that a profile's ranges are about."""

    def under(self, profile: Any) -> Self:
        """The same plan, priced with another profile."""


F = TypeVar("F", bound=Forecast)


def grouped(forecasts: Iterable[F], key: Callable[[F], str | None]) -> dict[str, list[F]]:
    groups = defaultdict(list)
    for forecast in forecasts:
        if (name := key(forecast)) is not None:
            groups[name].append(forecast)
    return dict(sorted(groups.items()))


def over(summary: Callable[[list[float]], float], values: Iterable[float | None]) -> float | None:
    """A summary of the sizes of those that are known."""
    sizes = [abs(float(value)) for value in values if value is not None]
    return summary(sizes) if sizes else None


Scores = dict[str, float | None]  # None where nothing of the kind was measured.


def by_source(forecasts: Iterable[F], score: Callable[[list[F]], Scores]) -> dict[str, Scores]:
    groups = grouped(forecasts, lambda forecast: forecast.run.measured.source)
    return {source: score(group) for source, group in groups.items()}


def overall(forecasts: Iterable[F], score: Callable[[list[F]], Scores]) -> Scores:
    """Sources differ a hundredfold in size, so each counts once."""
    sources = by_source(forecasts, score).values()
    return {name: over(statistics.mean, (each[name] for each in sources)) for name in score([])}


def time_score(forecasts: Iterable[Forecast]) -> Scores:
    return {"time_error": over(statistics.median, (each.time_error for each in forecasts))}


def unknown_engine(name: str, known: Iterable[str]) -> str:
    hint = did_you_mean(nearest(name, known, 0.8)[:1])
    return f"The engine {name} is unknown, so a typical one stands in.{hint}"
