"""Sums forecasts up. Sources differ a hundredfold in size, so each counts once."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from meshfit.calibration.forecast import Forecast


class Scores(NamedTuple):
    """None where nothing of the kind was measured."""

    step_error: float | None  # The median of its size.
    memory_error: float | None
    oom_missed: float | None  # Of the runs that ran out of memory, the share said to fit.
    good_refused: float | None
    # How much slower a sweep's predicted best is than its true best, on average.
    sweep_regret: float | None


def grouped(
    forecasts: Iterable[Forecast], key: Callable[[Forecast], str | None]
) -> dict[str, list[Forecast]]:
    groups = defaultdict(list)
    for forecast in forecasts:
        if (name := key(forecast)) is not None:
            groups[name].append(forecast)
    return dict(groups)


def by_source(forecasts: Iterable[Forecast]) -> dict[str, Scores]:
    groups = grouped(forecasts, lambda forecast: forecast.run.measured.source)
    return {source: _scores(group) for source, group in sorted(groups.items())}


def overall(sources: Iterable[Scores]) -> Scores:
    columns = zip(*sources, Scores(*[None] * len(Scores._fields)), strict=True)
    return Scores._make(_over(statistics.mean, column) for column in columns)


def _over(summary: Callable[[list[float]], float], values: Iterable[float | None]) -> float | None:
    sizes = [abs(float(value)) for value in values if value is not None]
    return summary(sizes) if sizes else None


def _scores(forecasts: Sequence[Forecast]) -> Scores:
    timed = (forecast for forecast in forecasts if forecast.run.measured.step_s)
    sweeps = grouped(timed, lambda forecast: forecast.run.measured.sweep).values()
    return Scores(
        step_error=_over(statistics.median, (f.step_error for f in forecasts)),
        memory_error=_over(statistics.median, (f.memory_error for f in forecasts)),
        oom_missed=_over(
            statistics.mean, (f.fits for f in forecasts if f.run.measured.fitted is False)
        ),
        good_refused=_over(
            statistics.mean, (not f.fits for f in forecasts if f.run.measured.fitted)
        ),
        sweep_regret=_over(statistics.mean, (_regret(sweep) for sweep in sweeps if len(sweep) > 1)),
    )


def _regret(sweep: Sequence[Forecast]) -> float:
    """The planner's choice is the fastest that it says fits."""
    chosen = min(sweep, key=lambda forecast: (not forecast.fits, forecast.prediction.step_s))
    return (chosen.run.measured.step_s or 0) / min(f.run.measured.step_s or 0 for f in sweep) - 1
