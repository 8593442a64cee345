"""The one table of what a plan may use, and which engines can run it."""

from collections.abc import Callable
from typing import NamedTuple

from meshfit.errors import MeshfitError
from meshfit.model.architecture import Attention, Experts
from meshfit.training.engine import MESHFIT, OTHER
from meshfit.training.job import Pins
from meshfit.training.layout import Layout
from meshfit.training.plan import Plan, Tiers
from meshfit.training.price.setting import Setting

# Stands for `meshfit train`, where an engine's name would. Plans for the engine `meshfit` may use
# every feature, and are marked where they need one that the runtime lacks.
RUNTIME = "meshfit train"


class Feature(NamedTuple):
    name: str
    pin: str  # The flag that asks for it.
    engines: str  # Those that run it, beside RUNTIME where `runs`.
    used: Callable[[Layout, Setting], bool]
    runs: bool = False


def _splits_unevenly(width: int, setting: Setting, key_heads: bool = False) -> bool:
    subs = (sub for block in setting.model.kinds for sub in block.sublayers)
    if key_heads:
        return any(sub.kv_heads % width for sub in subs if isinstance(sub, Attention))
    return bool(setting.model.fewest_heads % width)


def _experts_split_unevenly(layout: Layout, setting: Setting) -> bool:
    split, subs = layout.split, (sub for block in setting.model.kinds for sub in block.sublayers)
    experts = (sub for sub in subs if isinstance(sub, Experts))
    return any(sub.count % split.ep or sub.width % split.expert_tp for sub in experts)


def _micro_batches(layout: Layout, setting: Setting) -> float:
    return setting.job.global_batch / (layout.dp * layout.micro_batch)


_PARALLEL = "megatron torchtitan deepspeed nanotron"
# One replica with ZeRO 0, micro-batches, and recomputing all layers or none work everywhere.
FEATURES = (
    Feature("fp16", "precision", "megatron deepspeed fsdp", lambda _, s: s.job.precision == "fp16"),
    Feature("fp8", "precision", "megatron torchtitan fsdp", lambda _, s: s.job.precision == "fp8"),
    Feature("tf32", "precision", f"{_PARALLEL} fsdp", lambda _, s: s.job.precision == "tf32"),
    Feature("tensor parallelism", "tp", _PARALLEL, lambda at, _: at.split.tp > 1),
    Feature("heads that do not divide", "tp", "", lambda at, s: _splits_unevenly(at.split.tp, s)),
    Feature(
        "more tensor ranks than key heads",
        "tp",
        "megatron",
        lambda at, s: _splits_unevenly(at.split.tp, s, key_heads=True),
    ),
    Feature(
        "sequence parallelism",
        "sequence_parallel",
        "megatron torchtitan nanotron",
        lambda at, _: at.split.tp > 1 and at.split.sequence_parallel,
    ),
    Feature("pipeline parallelism", "pp", _PARALLEL, lambda at, _: at.pp > 1),
    Feature(
        "ring attention",
        "cp",
        "megatron torchtitan",
        lambda at, _: at.split.cp > 1 and at.split.cp_kind == "ring",
    ),
    Feature(
        "context parallelism by all-to-all",
        "cp",
        "megatron deepspeed",
        lambda at, _: at.split.cp > 1 and at.split.cp_kind == "all-to-all",
    ),
    Feature(
        "a length that its context and tensor ranks cannot halve evenly",
        "cp",
        "",
        lambda at, s: bool(
            s.job.seq_len % (2 * at.split.cp if at.split.cp > 1 else 1)
            or s.job.seq_len % (at.split.cp * (at.split.tp if at.split.sequence_parallel else 1))
        ),
    ),
    Feature(
        "expert parallelism", "ep", "megatron torchtitan deepspeed", lambda at, _: at.split.ep > 1
    ),
    Feature("experts that do not divide", "ep", "", _experts_split_unevenly),
    Feature(
        "experts with a tensor width of their own",
        "expert_tp",
        "megatron",
        lambda at, _: at.split.expert_tp not in (1, at.split.tp),
    ),
    Feature(
        "a batch that does not divide into equal micro-batches",
        "micro_batch",
        "",
        lambda at, s: not _micro_batches(at, s).is_integer(),
        runs=True,
    ),
    Feature(
        "the gpipe schedule",
        "schedule",
        "torchtitan nanotron",
        lambda at, _: at.pp > 1 and at.schedule == "gpipe",
    ),
    Feature("interleaved stages", "schedule", "megatron torchtitan", lambda at, _: at.chunks > 1),
    Feature(
        "interleaving micro-batches that are no multiple of the stages",
        "schedule",
        "",
        lambda at, s: at.chunks > 1 and bool(_micro_batches(at, s) % at.pp),
    ),
    Feature("the zero-bubble schedule", "schedule", "", lambda at, _: at.schedule == "zero-bubble"),
    Feature("ZeRO 1", "zero", "megatron deepspeed nanotron", lambda at, _: at.zero == 1, runs=True),
    Feature("ZeRO 2", "zero", "deepspeed fsdp torchtitan", lambda at, _: at.zero == 2, runs=True),
    Feature("ZeRO 3", "zero", "deepspeed fsdp torchtitan", lambda at, _: at.zero == 3, runs=True),
    Feature(
        "ZeRO 2 or 3 in a pipeline", "zero", "torchtitan", lambda at, _: at.zero >= 2 and at.pp > 1
    ),
    Feature(
        "sharding among some of the replicas",
        "shard_width",
        "megatron fsdp torchtitan",
        lambda at, _: at.zero > 0 and at.shard_width not in (None, at.copies),
    ),
    Feature(
        "selective recomputation", "recompute", "megatron torchtitan", lambda at, _: at.selective
    ),
)

# What only a plan file can ask for, and whether the cost model prices it. No engine runs it.
_PLAN_FEATURES: tuple[tuple[str, bool, Callable[[Plan], bool]], ...] = (
    (
        "devices left out or out of order",
        True,
        lambda p: [rank for s in p.stages for rank in s.ranks] != list(range(p.cluster.size)),
    ),
    ("offloading", False, lambda p: any(s.tiers != Tiers() for s in p.stages)),
    (
        "stages that split the batch differently",
        False,
        lambda p: len({(s.dp, s.batch_shares) for s in p.stages}) > 1,
    ),
)


def missing_from(engine: str) -> list[Feature]:
    if engine == RUNTIME:
        return [feature for feature in FEATURES if not feature.runs]
    if engine in (MESHFIT, OTHER):
        return []
    return [feature for feature in FEATURES if engine not in feature.engines.split()]


def lacking(plan: Plan, engine: str) -> list[str]:
    """The features of the plan that `engine`, which may be RUNTIME, cannot run."""
    setting, layouts = Setting.of(plan), set(map(plan.layout, plan.stages))
    names = [f.name for f in missing_from(engine) if any(f.used(at, setting) for at in layouts)]
    names += [name for name, _, used in _PLAN_FEATURES if used(plan)]
    if engine == RUNTIME:
        names += [f"the option {option}" for option in plan.options]
    elif engine != MESHFIT and any(s.batch_shares or s.state_shares for s in plan.stages):
        names.append("unequal shares")
    return names


def check_pins_run(pins: Pins) -> None:
    """Refuses, before the hardware is known, the pins that ask for more than the runtime runs."""
    neutral = {"offload": "none", "schedule": "1f1b"} | dict.fromkeys(("tp", "pp", "cp", "ep"), 1)
    asked = [name for name, value in neutral.items() if getattr(pins, name) not in (None, value)]
    if asked := asked + ["recompute"] * (pins.recompute == "selective"):
        raise MeshfitError(f"{pins.flags[asked[0]]}: {RUNTIME} cannot run that. Drop the pin.")


def check_priced(plan: Plan, source: str) -> None:
    if names := [name for name, priced, used in _PLAN_FEATURES if not priced and used(plan)]:
        raise MeshfitError(
            f"{source} uses {' and '.join(names)}, which meshfit cannot price. "
            "Plan again without that."
        )


def check_runs(plan: Plan, engine: str, source: str) -> None:
    if names := lacking(plan, engine):
        raise MeshfitError(
            f"{source} uses {' and '.join(names)}, which {engine} cannot run. Plan again "
            f"{'without that' if engine == RUNTIME else f'with --engine {engine}'}."
        )
