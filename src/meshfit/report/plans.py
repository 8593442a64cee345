"""What `meshfit plan train` shows."""

from collections.abc import Sequence
from typing import Any

from rich.console import Console

from meshfit.cost.profile import profile_for
from meshfit.report.hardware import show_assumptions, summary
from meshfit.report.text import count, figure, say, table
from meshfit.training import features
from meshfit.training.plan import Plan
from meshfit.training.prediction import Prediction
from meshfit.units import GIB, plural


def plans_json(ranked: Sequence[Prediction]) -> dict[str, Any]:
    best = ranked[0].plan
    return {
        "model": best.model.name,
        "cluster": best.cluster.name,
        "job": best.job.model_dump(exclude={"lengths"}),
        "assumptions": assumptions(best),
        "plans": [
            prediction.as_json()
            | prediction.plan.model_dump(mode="json", include={"stages", "schedule", "micro_batch"})
            | {"runnable": not features.lacking(prediction.plan, "run")}
            for prediction in ranked
        ],
    }


def assumptions(plan: Plan) -> list[str]:
    notes = (profile_for(device).note for device in plan.cluster.device_types)
    return [*plan.cluster.assumptions, *dict.fromkeys(filter(None, notes))]


def describe_layout(plan: Plan) -> str:
    stage = plan.stages[0]
    recomputed = f", {_recomputed(plan)} layers recomputed" if stage.recomputed_layers else ""
    return (
        f"{summary(plan.cluster)}; ZeRO {stage.zero}, micro-batches of up to "
        f"{plural(plan.micro_batch_tokens, 'token')}{recomputed}, {plan.job.precision}"
    )


def show_plans(console: Console, ranked: Sequence[Prediction]) -> None:
    best, plan = ranked[0], ranked[0].plan
    job = plan.job
    say(console, f"{plan.model.name} on {summary(plan.cluster)}", "bold")
    say(
        console,
        f"{plural(job.global_batch, 'sample')} of {job.seq_len:,} tokens a step, in "
        f"{job.precision}. All figures are predictions.",
    )
    console.print()
    layout = ["#", "dp", "tp", "pp", "ZeRO", "micro-\nbatch", "layers\nredone"]
    speed = ["step\ns", "MFU", "tokens\n/s", "$ per 1B\ntokens"]
    console.print(table([*layout, *speed], map(_speed_row, range(1, len(ranked) + 1), ranked)))
    console.print()
    kinds = ["weights", "grads", "optimizer", "activations", "logits", "buffers", "other"]
    console.print(table(["#", *kinds, "GiB"], map(_memory_row, range(1, len(ranked) + 1), ranked)))
    console.print()
    say(console, best.limit, "bold")
    low_s, high_s = best.step_s_range
    fullest = best.fullest.device
    say(
        console,
        f"Expect {figure(low_s)} to {figure(high_s)} s a step. Memory is that of the fullest "
        f"device, which has {figure(fullest.memory_gib)} GiB.",
    )
    if len(plan.stages) > 1:
        say(console, f"Layers by stage: {', '.join(str(s.layer_count) for s in plan.stages)}.")
    if job.seq_len > plan.model.context:
        say(console, f"The model was made for at most {plan.model.context:,} tokens.")
    if lacks := dict.fromkeys(name for p in ranked for name in features.lacking(p.plan, "run")):
        say(console, f"* Predicted only: `meshfit train` cannot run {' or '.join(lacks)}.")
    show_assumptions(console, assumptions(plan))


def _recomputed(plan: Plan) -> int:
    return sum(stage.recomputed_layers for stage in plan.stages)


def _speed_row(number: int, prediction: Prediction) -> list[object]:
    plan, stage = prediction.plan, prediction.plan.stages[0]
    return [
        f"{'*' if features.lacking(plan, 'run') else ''}{number}",
        *(stage.dp, stage.tp, len(plan.stages), stage.zero, plan.micro_batch, _recomputed(plan)),
        figure(prediction.step_s),
        f"{prediction.mfu:.0%}",
        count(prediction.tokens_per_s),
        figure(prediction.usd_per_billion_tokens),
    ]


def _memory_row(number: int, prediction: Prediction) -> list[object]:
    memory = prediction.fullest.memory
    digits = 1 if memory.total_gib >= 10 else 2
    return [number, *(f"{size / GIB:,.{digits}f}" for size in (*memory, sum(memory)))]
