"""The diagnosis of a run, from its folder."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from meshfit.diagnosis.corrections import corrected_cluster
from meshfit.diagnosis.events import RunEvent, read_events, split_hangs
from meshfit.diagnosis.findings import Finding, find_causes, known_slow_devices, paces
from meshfit.diagnosis.span import LEAST_STEPS, Array, Span
from meshfit.diagnosis.timings import BLOCKED, OWN, read_timings
from meshfit.errors import MeshfitError
from meshfit.hardware.cluster import Cluster
from meshfit.units import plural

TIMINGS, EVENTS = "timings.json", "events.jsonl"


class Phase(NamedTuple):
    name: str
    predicted_s: float
    measured_s: float


class RankTimes(NamedTuple):
    """Medians over the steps."""

    rank: int
    host: str
    loading_s: float
    compute_s: float
    predicted_compute_s: float
    pace: float
    transfer_s: float
    waiting_s: float


class Diagnosis(NamedTuple):
    findings: list[Finding]
    events: list[RunEvent]
    notes: list[str]
    steps: range = range(0)
    phases: tuple[Phase, ...] = ()
    ranks: tuple[RankTimes, ...] = ()
    cluster: Cluster | None = None  # Corrected.
    is_corrected: bool = False


def diagnose_run(folder: Path) -> Diagnosis:
    events = read_events(folder / EVENTS)
    earlier, current = split_hangs(events)
    hangs = [Finding("hang", event.ranks, event.text) for event in current]
    notes = [_recall(earlier)] if earlier else []
    if (folder / "job.json").exists() and not (folder / "model").exists():
        notes.append(_unfinished(folder))
    try:
        timings = read_timings(folder / TIMINGS) if (folder / TIMINGS).exists() else None
    except MeshfitError as error:
        if not (earlier or current):
            raise
        return Diagnosis(hangs, events, [*notes, str(error)])
    if not (timings and timings.steps):
        return Diagnosis(hangs, events, [*notes, "No step has been timed yet."])
    span = Span(timings)
    if len(span.steps) < LEAST_STEPS:
        notes.append(f"A verdict needs {LEAST_STEPS + 1} steps.")
    findings = find_causes(span)
    cluster = corrected_cluster(span, findings)
    return Diagnosis(
        [*findings, *known_slow_devices(span, findings), *hangs],
        events,
        notes,
        range(span.steps[0].step, span.steps[-1].step + 1),
        _phases(span),
        _ranks(span),
        cluster,
        cluster != span.plan.cluster,
    )


def _unfinished(folder: Path) -> str:
    saved = max(folder.glob("checkpoints/step-*/checkpoint.json"), default=None)
    goes = (
        f"resumes it from {saved.parent.name}" if saved else "starts it anew, as no step is saved"
    )
    return f"The run has not finished. If it is no longer running, the same command {goes}."


def _recall(hangs: list[RunEvent]) -> str:
    return (
        f"The run has started again after {plural(len(hangs), 'hang')}. The latest was at "
        f"{hangs[-1].time}: {hangs[-1].text}"
    )


def _phases(span: Span) -> tuple[Phase, ...]:
    """Of the rank that is held up least in each step, which is the one that sets the pace."""
    busiest = np.array(span.working)[span.blocked_s[:, span.working].argmin(axis=1)]
    parts = {name: span.measured[name][np.arange(len(busiest)), busiest] for name in OWN + BLOCKED}
    parts |= {"other": np.maximum(0, span.step_s - sum(parts.values())), "step": span.step_s}
    return tuple(
        Phase(name, float(np.median(span.predicted(name))), float(np.median(times)))
        for name, times in parts.items()
    )


def _ranks(span: Span) -> tuple[RankTimes, ...]:
    transfer_s = span.transfer_s()
    columns: list[Array] = [span.measured["loading"], span.measured["compute"]]
    columns += [span.predicted_compute_s, paces(span), transfer_s, span.blocked_s - transfer_s]
    medians = np.median(columns, axis=1).T.tolist()
    return tuple(RankTimes(r, span.timings.hosts[r], *medians[r]) for r in sorted(span.working))
