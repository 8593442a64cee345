"""Finds the fastest layouts that fit."""

import math
from collections.abc import Sequence

from meshfit.training.advice import explain_no_fit
from meshfit.training.job import Sample
from meshfit.training.layouts import Space
from meshfit.training.plan import Plan
from meshfit.training.prediction import Prediction, predict
from meshfit.training.step_time import StagePricer
from meshfit.units import ceil_div


def search(spaces: Sequence[Space], top: int = 5) -> list[Prediction]:
    """The `top` fastest plans, best first, no two with the same widths and ZeRO level.

    Plans are priced from their schedule tables in the order of a lower bound on their time,
    until the bound rules out the rest.
    """
    for space in spaces:
        space.check()
    candidates = [candidate for space in spaces for candidate in space.candidates()]
    plans = [candidate.plan for candidate in candidates if candidate.fits]
    if not plans:
        raise explain_no_fit(spaces, candidates)

    best: dict[tuple[int, ...], Prediction] = {}
    ranked: list[Prediction] = []
    bounds = [least_step_s(plan) for plan in plans]
    for bound_s, plan in sorted(zip(bounds, plans, strict=True), key=lambda pair: pair[0]):
        if len(ranked) == top and bound_s > ranked[-1].step_s:
            break
        first = plan.stages[0]
        layout = (first.dp, first.tp, len(plan.stages), first.zero)
        rival_s = best[layout].step_s if layout in best else math.inf
        if bound_s < rival_s and (prediction := predict(plan)).step_s < rival_s:
            best[layout] = prediction
            ranked = sorted(best.values(), key=lambda p: (p.step_s, p.peak_memory_gib))[:top]
    return ranked


def least_step_s(plan: Plan) -> float:
    """The first replica's compute alone: one trip to each stage, then all that stage's work."""
    job, sample = plan.job, plan.job.typical_sample
    rows = ceil_div(job.global_batch, plan.stages[0].dp)
    # The assignment makes at least this many micro-batches, and more would only be slower.
    count = ceil_div(rows * sample.tokens, plan.micro_batch_tokens)
    load = Sample.join([sample] * (rows // count))
    bound_s = trip_s = 0.0
    for index, stage in enumerate(plan.stages):
        device = plan.cluster.slots[stage.ranks[0]].device.id
        stage_s = StagePricer(plan, index).compute_s(device, load)
        bound_s = max(bound_s, trip_s + count * stage_s)
        trip_s += stage_s
    return bound_s
