"""A plan as Megatron-LM's arguments, in a file for bash to source."""

from meshfit.export.command import Command
from meshfit.export.exported import Exported
from meshfit.export.megatron_model import Flags, GptModel
from meshfit.export.shell import quote
from meshfit.export.uniform import BALANCED_ROUTING_NOTE, Uniform, heading, uniform
from meshfit.training.engine import find_engine
from meshfit.training.plan import Plan
from meshfit.units import ceil_div

NAME, VERSION = "megatron", "0.21.0"
ARRAY = "MEGATRON_ARGS"
_SHARDING = {2: "optim_grads", 3: "optim_grads_params"}


def export(plan: Plan, source: str) -> Exported:
    model = GptModel(plan.model)
    run = uniform(plan, NAME, source)
    sections = {
        "Model": model.flags(plan.job.seq_len),
        "Batch and precision": _batch(run),
        "Layout": _widths(run, model) | _experts(run) | _stages(run),
        "State and recomputation": _state(run) | _recomputation(run),
        "Overlap and kernels": _overlap(run),
    }
    lines = [heading(plan), *_environment(run), f"{ARRAY}=("]
    for title, flags in sections.items():
        used = {name: v for name, v in flags.items() if v is not None and v is not False}
        if given := [_flag(name, value) for name, value in used.items()]:
            lines += [f"  # {title}", *given]
    content = "\n".join([*lines, ")", ""])
    notes = (*run.notes, model.note, *_notes(run, model))
    return Exported(NAME, content, f"megatron-core {VERSION}", notes)


def command(exported: Exported) -> Command:
    note = (
        "Start the script in Megatron-LM's folder, or set MEGATRON_SCRIPT to its pretrain_gpt.py. "
        "The script's arguments go to Megatron."
    )
    words = f'-- "${{MEGATRON_SCRIPT:-pretrain_gpt.py}}" "${{{ARRAY}[@]}}" "$@"'
    setup = tuple(exported.content.splitlines()[1:])  # The script has the heading already.
    return Command(setup, words, (*exported.notes, note), (exported.checked_against,))


def _flag(name: str, value: object) -> str:
    return f"  --{name}" if value is True else f"  --{name} {quote(str(value))}"


def _environment(run: Uniform) -> list[str]:
    lines = [f"export {name}={value}" for name, value in run.environment.items()]
    if run.layout.zero >= 2:  # Megatron-FSDP refuses the one queue that tensor overlap asks for.
        return [*lines, "unset CUDA_DEVICE_MAX_CONNECTIONS"]
    if run.layout.split.tp * run.layout.split.cp > 1:
        return [*lines, "export CUDA_DEVICE_MAX_CONNECTIONS=1"]
    return lines


def _batch(run: Uniform) -> Flags:
    job, multiple = run.plan.job, find_engine(NAME).vocab_multiple * run.layout.split.tp
    wide = _in_bf16(run) or (job.precision == "fp16" and "fp32-gradients" in run.plan.options)
    return {
        "seq-length": job.seq_len,
        "micro-batch-size": run.layout.micro_batch,
        "global-batch-size": job.global_batch,
        # Without it, the tokenizer decides the embedding's size.
        "padded-vocab-size": ceil_div(run.plan.model.vocab, multiple) * multiple,
        "bf16": _in_bf16(run),
        "fp16": job.precision == "fp16",
        "fp8-format": "hybrid" if job.precision == "fp8" else None,
        "accumulate-allreduce-grads-in-fp32": wide,
        "megatron-fsdp-main-grads-dtype": "fp32" if wide and run.layout.zero >= 2 else None,
        "megatron-fsdp-grad-comm-dtype": "fp32" if wide and run.layout.zero >= 2 else None,
    }


def _gathers_keys(run: Uniform, model: GptModel) -> bool:
    """Megatron's ring cannot take windowed or sparse attention."""
    split = run.layout.split
    return split.cp > 1 and split.cp_kind == "ring" and bool(model.window or model.is_sparse)


def _widths(run: Uniform, model: GptModel) -> Flags:
    split = run.layout.split
    kind = "a2a" if split.cp_kind == "all-to-all" else "p2p"
    kind = "all_gather" if _gathers_keys(run, model) else kind
    return {
        "tensor-model-parallel-size": split.tp,
        "sequence-parallel": split.tp > 1 and split.sequence_parallel,
        "context-parallel-size": split.cp,
        "cp-comm-type": kind if split.cp > 1 else None,
    }


def _experts(run: Uniform) -> Flags:
    if not run.plan.model.fewest_experts:
        return {}
    split, options = run.layout.split, run.plan.options
    fused = "fused-dispatch" in options and split.ep > 1
    return {
        "expert-model-parallel-size": split.ep,
        "expert-tensor-parallel-size": split.expert_tp,
        "moe-token-dispatcher-type": "flex" if fused else "alltoall",
        "moe-flex-dispatcher-backend": "deepep" if fused else None,
        "moe-router-dtype": "fp32" if fused else None,
        "moe-permute-fusion": True,
        "moe-router-force-load-balancing": "balanced-routing" in options,
    }


def _stages(run: Uniform) -> Flags:
    layout, sizes = run.layout, [stop - start for start, stop in run.chunks]
    flags: Flags = {"pipeline-model-parallel-size": layout.pp}
    if len(set(sizes)) > 1:  # E is the embedding, t a layer, and L the head with the loss.
        flags["pipeline-model-parallel-layout"] = f"E{'|'.join(f't*{n}' for n in sizes)},L"
    elif layout.chunks > 1:
        flags["num-virtual-stages-per-pipeline-rank"] = layout.chunks
    return flags


def _state(run: Uniform) -> Flags:
    layout = run.layout
    flags: Flags = {"use-distributed-optimizer": layout.zero > 0}
    if layout.zero >= 2:
        flags["use-megatron-fsdp"] = True
        flags["data-parallel-sharding-strategy"] = _SHARDING[layout.zero]
        flags["ckpt-format"] = "fsdp_dtensor"
    if layout.zero and layout.shards < layout.copies:
        flags["num-distributed-optimizer-instances"] = layout.copies // layout.shards
    return flags


def _recomputation(run: Uniform) -> Flags:
    if run.layout.selective:
        return {"recompute-granularity": "selective", "recompute-modules": "core_attn"}
    if not run.recomputed:
        return {}
    return {
        "recompute-granularity": "full",
        "recompute-method": "uniform" if run.recomputes_all else "block",
        "recompute-num-layers": 1 if run.recomputes_all else run.recomputed,
    }


def _overlap(run: Uniform) -> Flags:
    layout, options = run.layout, run.plan.options
    return {
        "overlap-grad-reduce": layout.copies > 1 or layout.zero >= 2,
        "overlap-param-gather": (layout.copies > 1 and layout.zero > 0) or layout.zero >= 2,
        "tp-comm-overlap": layout.split.tp > 1 and layout.split.sequence_parallel and _in_bf16(run),
        "cross-entropy-loss-fusion": "fused-loss" in options or "compiled" in options,
        "attention-backend": "unfused" if "unfused-attention" in options else None,
    }


def _in_bf16(run: Uniform) -> bool:
    return run.plan.job.precision in ("bf16", "fp8")


def _notes(run: Uniform, model: GptModel) -> list[str]:
    plan, split = run.plan, run.layout.split
    notes = []
    if _gathers_keys(run, model):
        notes.append(
            "Megatron's ring cannot take this model's attention, so the same keys travel in one "
            "all-gather. That takes more memory and overlaps less than predicted."
        )
    if split.tp > 1 and split.sequence_parallel and not _in_bf16(run):
        notes.append(
            "--tp-comm-overlap is left out, since its buffers are in bf16. The predicted time "
            "assumes that overlap."
        )
    if "compiled" in plan.options:
        notes.append("The option compiled becomes Megatron's fused kernels and fused loss.")
    if run.balances_routing:
        notes.append(BALANCED_ROUTING_NOTE)
    return [
        *notes,
        f'Run pretrain_gpt.py on {plan.world_size} ranks with "${{{ARRAY}[@]}}", and add the data, '
        "the tokenizer, --train-iters and --lr.",
    ]
