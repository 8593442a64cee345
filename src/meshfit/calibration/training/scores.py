"""Sums up one source's training forecasts."""

import statistics
from collections.abc import Sequence

from meshfit.calibration.forecast import Scores, grouped, over
from meshfit.calibration.training.forecast import Forecast


def scores(forecasts: Sequence[Forecast]) -> Scores:
    timed = (forecast for forecast in forecasts if forecast.run.measured.step_s)
    sweeps = grouped(timed, lambda forecast: forecast.run.measured.sweep).values()
    return {
        "step_error": over(statistics.median, (f.step_error for f in forecasts)),
        "memory_error": over(statistics.median, (f.memory_error for f in forecasts)),
        # Of the runs that ran out of memory, the share said to fit.
        "oom_missed": over(
            statistics.mean, (f.fits for f in forecasts if f.run.measured.fitted is False)
        ),
        "good_refused": over(
            statistics.mean, (not f.fits for f in forecasts if f.run.measured.fitted)
        ),
        # How much slower a sweep's predicted best is than its true best, on average.
        "sweep_regret": over(statistics.mean, (_regret(s) for s in sweeps if len(s) > 1)),
    }


def _regret(sweep: Sequence[Forecast]) -> float:
    """The planner's choice is the fastest that it says fits."""
    chosen = min(sweep, key=lambda forecast: (not forecast.fits, forecast.prediction.step_s))
    return (chosen.run.measured.step_s or 0) / min(f.run.measured.step_s or 0 for f in sweep) - 1
