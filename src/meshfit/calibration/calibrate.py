"""Fits a profile, and finds out how well it predicts runs that the fit did not see."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from meshfit.calibration.fit import Fit
from meshfit.calibration.forecast import Forecast, forecast_all
from meshfit.calibration.resolve import Resolver
from meshfit.calibration.runs import BadRow, Run
from meshfit.cost.profile import Errors, Profile, generation
from meshfit.errors import MeshfitError
from meshfit.training.engine import OTHER

_MODEL_FOLDS = 5
# With fewer, a check says too little, and the starting profile's ranges are kept.
_FEWEST_RUNS, _FEWEST_SOURCES = 10, 5
_COVERED = 0.8
_ABSURD = 50  # No profile explains an error of this factor.


class Calibration(NamedTuple):
    profile: Profile
    bad: list[BadRow]
    # The runs as predicted: `before` and `after` the fit, and by fits that left out their
    # `model`, their `source`, or their source and were not told the `engine`.
    checks: dict[str, list[Forecast]]


def calibrate(
    rows: Sequence[Run | BadRow], resolver: Resolver, start: Profile, tell: Callable[[str], None]
) -> Calibration:
    def under(profile: Profile, runs: Iterable[Run]) -> list[Forecast]:
        return [f for f in forecast_all(list(runs), resolver, profile) if isinstance(f, Forecast)]

    found = forecast_all(rows, resolver, start)
    bad = [each for each in found if isinstance(each, BadRow)]
    before = [f for f in found if isinstance(f, Forecast) and f.run.measured.fitted is not None]
    if not before:
        cause = f"The first error: {bad[0].error}" if bad else "Fill in step_s or peak_memory_gib."
        raise MeshfitError(f"No run has a measurement to fit. {cause}")
    for forecast in before:
        if not 1 / _ABSURD < 1 + (forecast.step_error or 0) < _ABSURD:
            raise MeshfitError(
                f"{forecast.run.where}, step_s: {forecast.run.measured.step_s:g} is over {_ABSURD} "
                f"times off the predicted {forecast.prediction.step_s:.3g}. Give it in seconds, or "
                "remove the row."
            )
    runs, fit = [forecast.run for forecast in before], Fit(before, start)
    for number in (1, 2):  # What a run leaves blank is chosen again, under the better profile.
        tell(f"Fitting, round {number} of 2")
        fit.improve(before if number == 1 else under(fit.profile, runs))
    checks = {"before": before, "after": under(fit.profile, runs)}

    def left_out(kind: str, folds: Sequence[object]) -> Iterable[tuple[Profile, list[Run]]]:
        fold_of = {id(run): fold for run, fold in zip(runs, folds, strict=True)}
        for number, fold in enumerate(names := dict.fromkeys(folds), start=1):
            tell(f"Leaving out {kind}, {number} of {len(names)}")
            held = [run for run in runs if fold_of[id(run)] == fold]
            yield fit.only(lambda f, fold=fold: fold_of[id(f.run)] != fold), held  # type: ignore[misc]

    models, sources = _model_folds(before), [run.measured.source for run in runs]
    if len(set(models)) > 1:
        checks["model"] = [f for pair in left_out("models", models) for f in under(*pair)]
    if len(set(sources)) > 1:
        checks["source"], checks["engine"] = [], []
        for profile, held in left_out("sources", sources):
            checks["source"] += under(profile, held)
            checks["engine"] += under(profile, map(_of_unknown_engine, held))
    errors = _errors(checks, start.errors, len(set(sources)))
    profile = fit.profile.replace(errors=errors, measured=_measured(start, before))
    return Calibration(profile, bad, checks)


def _of_unknown_engine(run: Run) -> Run:
    return run._replace(settings=run.settings.replace(framework=OTHER))


def _model_folds(forecasts: Sequence[Forecast]) -> list[int]:
    """Variants of a model, in heads, context or vocabulary, count as one."""
    models = (forecast.prediction.plan.model for forecast in forecasts)
    sizes = [(model.hidden, model.layers, model.fewest_experts) for model in models]
    folds = {size: index % _MODEL_FOLDS for index, size in enumerate(sorted(set(sizes)))}
    return [folds[size] for size in sizes]


def _errors(checks: dict[str, list[Forecast]], start: Errors, sources: int) -> Errors:
    measured, unmeasured = _covering(checks.get("model", ())), _covering(checks.get("engine", ()))
    if unmeasured is None or sources < _FEWEST_SOURCES:
        unmeasured = start.unmeasured
    if measured is None:  # The range is never narrower than the fit's own errors.
        measured = max(start.measured, _covering(checks["after"], fewest=1) or 0)
    return Errors(measured=measured, unmeasured=max(measured, unmeasured))


def _covering(forecasts: Iterable[Forecast], fewest: int = _FEWEST_RUNS) -> float | None:
    """The factor, less 1, that covers most step times when each source counts once."""
    errors = sorted(
        (abs(math.log1p(f.step_error)), f.run.measured.source)
        for f in forecasts
        if f.step_error is not None
    )
    counts, covered = Counter(source for _, source in errors), 0.0
    for error, source in errors if len(errors) >= fewest else ():
        covered += 1 / counts[source] / len(counts)
        if covered >= _COVERED:
            return round(math.expm1(error), 3)
    return None


def _measured(start: Profile, forecasts: Sequence[Forecast]) -> dict[str, tuple[str, ...]]:
    seen = {engine: set(names) for engine, names in start.measured.items()}
    for plan in (f.prediction.plan for f in forecasts if f.run.measured.step_s):
        seen.setdefault(plan.engine, set()).update(map(generation, plan.cluster.device_types))
    return {engine: tuple(sorted(names)) for engine, names in sorted(seen.items())}
