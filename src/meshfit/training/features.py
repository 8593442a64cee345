"""The one table of what a plan may use: what the cost model prices, and what the runtime runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from meshfit.errors import MeshfitError
from meshfit.training.job import Pins
from meshfit.training.plan import Plan, Tiers

Purpose = Literal["price", "run"]


@dataclass(frozen=True)
class Feature:
    name: str
    purposes: tuple[Purpose, ...]
    in_plan: Callable[[Plan], bool]
    # The pin that asks for it, with the values of that pin that do not.
    pin: str | None = None
    neutral: tuple[object, ...] = (1,)

    def in_pins(self, pins: Pins) -> bool:
        value = getattr(pins, self.pin) if self.pin else None
        if self.pin == "recompute":
            return value == "selective"
        return value is not None and value not in self.neutral


# Data parallelism, ZeRO, unequal shares, micro-batches and recomputed layers always work.
FEATURES = (
    Feature("tensor parallelism", ("price",), lambda p: any(s.tp > 1 for s in p.stages), "tp"),
    Feature("pipeline parallelism", ("price",), lambda p: len(p.stages) > 1, "pp"),
    Feature("fp16", ("price",), lambda p: p.job.precision == "fp16"),
    Feature(
        "devices left out or out of order",
        ("price",),
        lambda p: [rank for s in p.stages for rank in s.ranks] != list(range(p.cluster.size)),
    ),
    Feature("context parallelism", (), lambda p: any(s.cp > 1 for s in p.stages), "cp"),
    Feature("expert parallelism", (), lambda p: any(s.ep > 1 for s in p.stages), "ep"),
    Feature("selective recomputation", (), lambda p: False, "recompute"),
    Feature(
        "schedules other than 1f1b",
        (),
        lambda p: p.schedule != "1f1b" or any(len(s.chunks) > 1 for s in p.stages),
        "schedule",
        ("1f1b",),
    ),
    Feature(
        "offloading", (), lambda p: any(s.tiers != Tiers() for s in p.stages), "offload", ("none",)
    ),
    Feature(
        "stages that split the batch differently",
        (),
        lambda p: len({(s.dp, s.batch_shares) for s in p.stages}) > 1,
    ),
)


def lacking(plan: Plan, purpose: Purpose) -> list[str]:
    """The features of the plan that stand in the way of `purpose`."""
    return [f.name for f in FEATURES if purpose not in f.purposes and f.in_plan(plan)]


def check_plan(plan: Plan, purpose: Purpose, source: str) -> None:
    if names := lacking(plan, purpose):
        raise MeshfitError(
            f"{source} uses {' and '.join(names)}, which meshfit cannot {purpose}. "
            "Plan again without that."
        )


def check_pins(pins: Pins, purpose: Purpose) -> None:
    for feature in FEATURES:
        if feature.pin and purpose not in feature.purposes and feature.in_pins(pins):
            raise MeshfitError(
                f"{pins.flags[feature.pin]}: meshfit cannot {purpose} {feature.name}. Drop the pin."
            )


def pin_allows(pin: str, purpose: Purpose) -> bool:
    """Whether the search may move `pin` away from its neutral value."""
    return all(purpose in feature.purposes for feature in FEATURES if feature.pin == pin)
