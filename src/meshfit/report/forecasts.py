"""What `meshfit predict` and `meshfit calibrate` show."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console

from meshfit.calibration.forecast import Forecast
from meshfit.calibration.runs import BadRow
from meshfit.calibration.scores import Scores, by_source, overall
from meshfit.report.text import figure, say, table
from meshfit.units import plural

if TYPE_CHECKING:  # It imports SciPy, which predicting does not need.
    from meshfit.calibration.calibrate import Calibration

_SCORE_HEADERS = ("step\ntime", "peak\nmemory", "OOM\nmissed", "good\nrefused", "sweep\nregret")
_CHECKS = {
    "before": "before the fit",
    "after": "after, on the same runs",
    "model": "models left out",
    "source": "a source left out",
    "engine": "the same, engine unknown",
}


def run_json(found: Forecast | BadRow) -> dict[str, Any]:
    if isinstance(found, BadRow):
        return found._asdict()
    prediction, plan, measured = found.prediction, found.prediction.plan, found.run.measured
    compared = {
        "measured_step_s": measured.step_s,
        "step_error": found.step_error,
        "measured_peak_memory_gib": measured.peak_memory_gib,
        "memory_error": found.memory_error,
        "warnings": list(found.run.warnings) or None,
    }
    return {
        "id": found.run.id,
        "fits": found.fits,
        "step_s": prediction.step_s,
        "step_s_range": list(prediction.step_s_range),
        "peak_memory_gib": found.memory_gib,
        "memory_kind": found.run.settings.memory_kind,
        "mfu": prediction.mfu,
        "micro_batch": plan.micro_batch,
        "virtual_stages": len(plan.stages[0].chunks),
        "recomputed_layers": sum(stage.recomputed_layers for stage in plan.stages),
    } | {key: value for key, value in compared.items() if value is not None}


def _scores_json(forecasts: Sequence[Forecast]) -> dict[str, Any]:
    sources = by_source(forecasts)
    each = {name: scores._asdict() for name, scores in sources.items()}
    return overall(sources.values())._asdict() | {"sources": each}


def _good(found: Sequence[Forecast | BadRow]) -> list[Forecast]:
    return [each for each in found if isinstance(each, Forecast)]


def predictions_json(found: Sequence[Forecast | BadRow]) -> dict[str, Any]:
    return {"runs": list(map(run_json, found)), "errors": _scores_json(_good(found))}


def calibration_json(calibration: "Calibration") -> dict[str, Any]:
    def check(forecasts: Sequence[Forecast]) -> dict[str, Any]:
        runs = [run_json(f) | {"source": f.run.measured.source} for f in forecasts]
        return _scores_json(forecasts) | {"runs": runs}

    return {
        "profile": calibration.profile.model_dump(mode="json"),
        "checks": {name: check(forecasts) for name, forecasts in calibration.checks.items()},
        "skipped": list(map(run_json, calibration.bad)),
    }


def show_predictions(console: Console, found: Sequence[Forecast | BadRow]) -> None:
    good = _good(found)
    compared = any(f.run.measured.step_s or f.run.measured.peak_memory_gib for f in good)
    headers = ["id", "fits", "step s", "measured", "error", "GiB", "measured", "error"]
    kept = range(len(headers)) if compared else (0, 1, 2, 5)
    if good:
        rows = ([cells[i] for i in kept] for cells in map(_run_row, good))
        console.print(table([headers[i] for i in kept], rows, left=1))
    if compared:
        sources = by_source(good)
        rows = ([name, *_percents(scores)] for name, scores in sources.items())
        mean = [["mean of sources", *_percents(overall(sources.values()))]] * (len(sources) > 1)
        console.print()
        console.print(table(["median error", *_SCORE_HEADERS], [*rows, *mean], left=1))
    _show_warnings(console, good)
    _show_bad(console, [each for each in found if isinstance(each, BadRow)])


def show_calibration(console: Console, calibration: "Calibration") -> None:
    checks, errors = calibration.checks, calibration.profile.errors
    rows = (
        [_CHECKS[name], *_percents(overall(by_source(f).values()))] for name, f in checks.items()
    )
    sources = plural(len(by_source(checks["after"])), "source")
    say(console, f"Fitted to {plural(len(checks['after']), 'run')} from {sources}.", "bold")
    console.print(table(["median error", *_SCORE_HEADERS], rows, left=1))
    if len(checks) == 2:
        say(console, "With one model and one source, nothing could be left out to check the fit.")
    say(
        console,
        f"Ranges will be {errors.measured:.0%} either way where the engine and the hardware were "
        f"measured, and {errors.unmeasured:.0%} or more elsewhere.",
    )
    if (overall(by_source(checks["after"]).values()).step_error or 0) > errors.measured / 2:
        say(console, "The fit is poor. Check the runs' settings with `meshfit predict`.", "bold")
    _show_warnings(console, checks["after"])
    _show_bad(console, calibration.bad)


def _show_warnings(console: Console, forecasts: Sequence[Forecast]) -> None:
    for warning in dict.fromkeys(text for each in forecasts for text in each.run.warnings):
        say(console, warning)


def _show_bad(console: Console, bad: Sequence[BadRow]) -> None:
    for row in bad:
        say(console, f"{row.id} was skipped. {row.error}")


def _run_row(forecast: Forecast) -> list[object]:
    measured = forecast.run.measured
    errors = (forecast.step_error, forecast.memory_error)
    step, memory = (None if error is None else f"{error:+.0%}" for error in errors)
    return [
        forecast.run.id,
        "yes" if forecast.fits else "no",
        *(figure(forecast.prediction.step_s), figure(measured.step_s), step),
        *(figure(forecast.memory_gib), figure(measured.peak_memory_gib), memory),
    ]


def _percents(scores: Scores) -> list[str | None]:
    return [None if score is None else f"{score:.1%}" for score in scores]
