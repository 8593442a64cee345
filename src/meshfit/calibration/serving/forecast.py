"""What the cost model says of each serving run, beside what was measured."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from meshfit.calibration.forecast import Scores, Traits, over
from meshfit.calibration.serving.resolve import Bench, resolve
from meshfit.calibration.serving.runs import FIGURES, ServingRun
from meshfit.cost.profile import generation
from meshfit.cost.serving_profile import ServingProfile
from meshfit.model.architecture import Architecture
from meshfit.serving.engine import OTHER
from meshfit.serving.loads import under_load
from meshfit.serving.open_load import means
from meshfit.serving.outcome import Outcome
from meshfit.serving.simulator.run import simulate

ERRORS = {
    "ttft_ms": "ttft_error",
    "tpot_ms": "tpot_error",
    "output_tokens_per_s": "throughput_error",
    "joules_per_output_token": "energy_error",
}


class Forecast(NamedTuple):
    run: ServingRun
    bench: Bench
    figures: dict[str, float | None]  # By the columns' names.
    outcome: Outcome | None  # If it was simulated.

    @property
    def traits(self) -> Traits:
        service, device = self.bench.plan.service, self.bench.replica.devices[0]
        known = service.engine != OTHER
        return Traits(service.engine, known, None, service.year, generation(device))

    @property
    def model(self) -> Architecture:
        return self.bench.plan.service.model

    @property
    def fits(self) -> bool:
        return self.bench.replica.fits

    def error(self, figure: str) -> float | None:
        """Predicted over measured, less 1."""
        predicted, measured = self.figures[figure], getattr(self.run.measured, figure)
        return predicted / measured - 1 if predicted and measured else None

    @property
    def time_error(self) -> float | None:
        """That of the time of an output token, or else of the throughput."""
        error = self.error("tpot_ms")
        return self.error("output_tokens_per_s") if error is None else error

    def under(self, profile: ServingProfile) -> "Forecast":
        return forecast(self.run, self.bench, profile)


def forecast_run(
    load_model: Callable[[str], Architecture], run: ServingRun, profile: ServingProfile
) -> Forecast:
    bench = resolve(run, load_model)
    model, context = bench.plan.service.model, bench.plan.service.context
    if context > model.context:
        warning = (
            f"{run.where}: a request has {context:,} tokens, and the model's config allows "
            f"{model.context:,}. Its context is taken to have been extended."
        )
        run = run._replace(warnings=(*run.warnings, warning))
    return forecast(run, bench, profile)


def forecast(run: ServingRun, bench: Bench, profile: ServingProfile) -> Forecast:
    trace = bench.trace if bench.replica.fits else None
    outcome = simulate(bench.plan, trace, profile) if trace else None
    found = means(outcome) if outcome else under_load(bench.replica.under(profile), bench.load)
    figures = (
        1e3 * found.ttft_s,
        1e3 * found.tpot_s,
        found.output_tokens_per_s * bench.replicas,
        found.joules_a_token,
    )
    return Forecast(run, bench, dict(zip(FIGURES, figures, strict=True)), outcome)


def scores(forecasts: Sequence[Forecast]) -> Scores:
    medians = {
        name: over(statistics.median, (f.error(figure) for f in forecasts))
        for figure, name in ERRORS.items()
    }
    timed = (f for f in forecasts if any(f.error(figure) is not None for figure in FIGURES))
    return medians | {"good_refused": over(statistics.mean, (not f.fits for f in timed))}
