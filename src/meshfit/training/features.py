"""Holds plans and pins against what an engine can run."""

from collections.abc import Callable

from meshfit.errors import MeshfitError
from meshfit.training.engine import MESHFIT, OTHER
from meshfit.training.feature_table import FEATURES, FINISHED_FEATURES, Feature
from meshfit.training.job import Pins
from meshfit.training.plan import Plan, Tiers
from meshfit.training.price.setting import Setting

# Stands for `meshfit train`, where an engine's name would. Plans for the engine `meshfit` may use
# every feature, and are marked where they need one that the runtime lacks.
RUNTIME = "meshfit train"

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


def missing_from(engine: str, finished: bool = True) -> list[Feature]:
    """Without `finished`, only those that can be asked of a layout which is half made."""
    table = (*FEATURES, *FINISHED_FEATURES) if finished else FEATURES
    if engine == RUNTIME:
        return [feature for feature in table if not feature.runs]
    if engine in (MESHFIT, OTHER):
        return []
    return [feature for feature in table if engine not in feature.engines.split()]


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
