"""The log of Megatron-LM or of Megatron-DeepSpeed: its arguments, step times and memory."""

import ast
import re
import statistics
from pathlib import Path
from typing import Any

from meshfit.calibration.logs.given import Given
from meshfit.calibration.logs.megatron_model import architecture
from meshfit.calibration.rows import Logged
from meshfit.calibration.training.runs import COLUMNS, TrainingRun
from meshfit.errors import MeshfitError
from meshfit.training.plan import Plan
from meshfit.training.plan_file import load_plan

ELAPSED = "elapsed time per iteration (ms)"
ARGUMENTS = re.compile(r"-{10} arguments -{10}")
_ARGUMENT = re.compile(r"\s(\w+) \.{3,} (.*)")
_STEP = re.compile(rf"{re.escape(ELAPSED)}: *(\d+\.?\d*)(?=\s)(?:.*?global batch size: *(\d+)\s)?")
_ITERATION = re.compile(r"iteration +(\d+)/")
_MEMORY = re.compile(r"\(after (\d+) iterations\) memory \(MB\).*max reserved: *(\d+\.\d*)")
_PADDED = re.compile(r"padded vocab .*new size: *(\d+)")
_SAME = {
    "devices": "world_size",
    "seq_len": "seq_length",
    "micro_batch": "micro_batch_size",
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "virtual_stages": "virtual_pipeline_model_parallel_size",
    "expert_tp": "expert_tensor_parallel_size",
    "sequence_parallel": "sequence_parallel",
}
_OPTIONS = {"tp_comm_overlap": "async-tp", "moe_router_force_load_balancing": "balanced-routing"}
_SHARDED = ("use_torch_fsdp2", "use_custom_fsdp", "use_megatron_fsdp")


def read(text: str, path: Path, given: Given) -> list[TrainingRun]:
    """A job that was started again prints its arguments again, and is another run."""
    parts = [part for part in ARGUMENTS.split(f"{text}\n") if _STEP.search(part)]
    if not parts:
        raise MeshfitError(
            f"{path} has no line with `{ELAPSED}`. The last rank prints those: add its output."
        )
    return [
        _run(part, f"{path}{f', start {number}' * (len(parts) > 1)}", path, given)
        for number, part in enumerate(parts, 1)
    ]


def _run(text: str, where: str, path: Path, given: Given) -> TrainingRun:
    head, _, rest = text.partition("end of arguments")
    args = {name: _literal(value) for name, value in _ARGUMENT.findall(head)} if rest else {}
    if padded := _PADDED.search(text):
        args["padded_vocab_size"] = int(padded[1])
    step_s, batch, warnings = _steps(text, bool(args))
    said = {"framework": "megatron", **_settings(args)}
    said["global_batch"] = batch or args.get("global_batch_size")
    plan = load_plan(given.plan) if given.plan else None
    if plan:
        _check_is_of(plan, said, where)
        plan = plan.replace(engine=said["framework"])  # It may have been exported to this one.
        said["seq_len"], said["global_batch"] = plan.job.seq_len, plan.job.global_batch
    model = architecture(args, where) if args and not (plan or "model" in given.cells) else None
    said |= {"model": model and model.name, "memory_kind": "reserved"}
    # Megatron's own optimizer makes its moments in the first update, after that step's peak.
    settled = 1 if args.get("deepspeed") else 2
    peaks = [float(mib) / 1024 for steps, mib in _MEMORY.findall(text) if int(steps) >= settled]
    measured = {"step_s": step_s, "peak_memory_gib": max(peaks, default=None)}
    kind = COLUMNS if plan else COLUMNS._replace(required=(*COLUMNS.required, "devices"))
    return given.run(where, path, kind, said, measured, Logged(plan, model), warnings)


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text.strip()


def _steps(text: str, from_its_start: bool) -> tuple[float, int | None, list[str]]:
    """The median time at the last batch size, which a ramp ends at. The first step warms up."""
    steps = [(float(ms) / 1e3, int(batch or 0)) for ms, batch in _STEP.findall(text)]
    first = _ITERATION.search(text)
    cold = from_its_start or bool(first and first[1] == "1")
    warm = steps[cold:] or steps
    only_cold = cold and len(steps) == 1
    warnings = ["it has only its first step, which is slower than the rest."] if only_cold else []
    batch = steps[-1][1]
    return statistics.median(s for s, size in warm if size == batch), batch or None, warnings


def _settings(args: dict[str, Any]) -> dict[str, object]:
    if not args:
        return {}
    ulysses = args.get("ds_sequence_parallel_size") not in (None, 1)
    flash = any(on for name, on in args.items() if name.startswith("use_flash_attn"))
    fused = args.get("transformer_impl") == "transformer_engine"
    fused &= not str(args.get("attention_backend")).endswith(("unfused", "local"))
    options = [option for name, option in _OPTIONS.items() if args.get(name)]
    options += ["fp32-gradients"] * bool(args.get("accumulate_allreduce_grads_in_fp32"))
    zero = 3 if any(map(args.get, _SHARDED)) else int(bool(args.get("use_distributed_optimizer")))
    chunks = args.get("virtual_pipeline_model_parallel_size")
    return {name: args.get(argument) for name, argument in _SAME.items()} | {
        "framework": "deepspeed" if args.get("deepspeed") else "megatron",
        "precision": next((name for name in ("fp8", "bf16", "fp16") if args.get(name)), "fp32"),
        "cp": args.get("ds_sequence_parallel_size" if ulysses else "context_parallel_size"),
        "ep": args.get("expert_model_parallel_size") or args.get("moe_expert_parallel_size"),
        "zero": args.get("zero_stage") if args.get("deepspeed") else zero,
        "schedule": "interleaved" if chunks not in (None, 1) else "1f1b",
        "recompute": _recompute(args),
        "attention": "flash" if flash or fused else "unfused",
        "options": options,
    }


def _recompute(args: dict[str, Any]) -> str:
    granularity = args.get("recompute_granularity")
    if granularity == "full" and args.get("recompute_method") == "block":
        return str(args.get("recompute_num_layers"))
    return "full" if args.get("checkpoint_activations") else str(granularity or "none")


def _check_is_of(plan: Plan, said: dict[str, object], where: str) -> None:
    planned = {
        "devices": len(plan.ranks),
        "seq_len": plan.job.seq_len,
        "global_batch": plan.job.global_batch,
        "micro_batch": plan.micro_batch,
        "tp": plan.stages[0].tp,
        "pp": len(plan.stages),
    }
    for name, value in planned.items():
        if said.get(name) not in (None, value):
            raise MeshfitError(
                f"{where} ran with {name} {said[name]}, and --plan has {value}. Give the plan that "
                "was run, or --device in its place."
            )
