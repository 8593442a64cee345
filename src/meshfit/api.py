"""The library calls behind the commands. The public ones return what `--json` prints."""

from pathlib import Path
from typing import Any

from meshfit.errors import MeshfitError
from meshfit.hardware.source import is_local, load_clusters
from meshfit.model.source import load_model
from meshfit.report.model import model_json
from meshfit.report.plans import plans_json
from meshfit.runtime import find_prober, find_reader
from meshfit.training.features import Purpose
from meshfit.training.job import Job, Pins, default_precision
from meshfit.training.layouts import Space
from meshfit.training.plan_file import save_plan
from meshfit.training.prediction import Prediction
from meshfit.training.search import search

__all__ = ["MeshfitError", "describe_model", "plan_training", "rank_plans"]


def describe_model(model: str | Path) -> dict[str, Any]:
    """The sizes of a model, given as a hub id, a folder or a `config.json`."""
    return model_json(load_model(model, find_reader()))


def plan_training(
    model: str | Path,
    cluster: str | Path = "local",
    *,
    seq_len: int,
    global_batch: int,
    output: str | Path | None = None,
    **options: Any,
) -> dict[str, Any]:
    """`meshfit plan train`. `options` are its other flags, such as `zero=3` or `micro_batch=2`."""
    found = rank_plans(model, str(cluster), seq_len=seq_len, global_batch=global_batch, **options)
    if output is not None:
        save_plan(found[0], output)
    return plans_json(found)


def rank_plans(
    model: str | Path,
    cluster: str,
    *,
    seq_len: int,
    global_batch: int,
    precision: str | None = None,
    engine: str = "meshfit",
    nproc: int | None = None,
    network_gbps: float | None = None,
    top: int = 5,
    **pinned: object,
) -> list[Prediction]:
    if engine.lower() != "meshfit":
        raise MeshfitError(f"--engine {engine}: meshfit plans training for itself only. Drop it.")
    if top < 1:
        raise MeshfitError(f"--top must be at least 1, not {top}.")
    pins = Pins.from_flags(**pinned)
    job = Job.from_flags(seq_len=seq_len, global_batch=global_batch, precision=precision or "fp32")
    architecture = load_model(model)
    if architecture.learned_positions and seq_len > architecture.context:
        raise MeshfitError(
            f"--seq-len {seq_len} exceeds the {architecture.context} learned positions of "
            f"{architecture.name}. Lower it."
        )
    # A plan for this machine is one to run, unless the pins ask about something else.
    local = is_local(cluster)
    what_if = (pins.tp or 1) * (pins.pp or 1) > 1
    purpose: Purpose = "run" if local and not what_if else "price"
    if local and nproc is None and (pins.dp or what_if):
        nproc = pins.least_ranks
    clusters = load_clusters(cluster, find_prober, nproc, network_gbps)
    job = job if precision else job.replace(precision=default_precision(clusters[0]))
    return search([Space(architecture, each, job, pins, purpose) for each in clusters], top)
