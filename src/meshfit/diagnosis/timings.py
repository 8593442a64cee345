"""`timings.json`: where each rank's time went in a run's latest steps, and what was expected."""

import json
from pathlib import Path
from typing import Self

from pydantic import model_validator

from meshfit.files import read_json, write_text
from meshfit.training.plan import Plan
from meshfit.values import Count, Index, NonNegative, Positive, Value, without_format

FORMAT = 1
# What a rank does by itself, and the transfers that it is held up in. `totals` is the sum of the
# loss and the gradients' norm, at which a step's ranks finally meet.
OWN = ("loading", "compute", "update", "offload", "saving")
BLOCKED = ("tensor", "context", "expert", "data", "pipeline", "totals")
# Beside those seconds, the rows that the rank's experts computed.
COLUMNS = (*OWN, *BLOCKED, "expert_rows")


class StepTimes(Value):
    step: Count
    step_s: Positive
    measured: dict[str, tuple[NonNegative, ...]]  # By column, and then by rank.
    predicted: dict[str, NonNegative]  # Of the busiest rank, by column, and the whole `step`.
    predicted_compute_s: tuple[NonNegative, ...]  # By rank.

    def column(self, name: str) -> tuple[float, ...]:
        """A run that does not offload need not list that."""
        absent = (0.0,) * len(self.predicted_compute_s) if name == "offload" else ()
        return self.measured.get(name, absent)


class LinkRate(Value):
    """Between two ranks of a node, or between the ranks of two nodes together."""

    ends: tuple[tuple[Index, ...], tuple[Index, ...]]
    gb_per_s: Positive
    expected_gb_per_s: Positive


class Timings(Value):
    plan: Plan
    hosts: tuple[str, ...]  # By rank.
    steps: tuple[StepTimes, ...]
    links: tuple[LinkRate, ...] = ()  # From the last time that they were tested.

    @model_validator(mode="after")
    def _covers_the_ranks(self) -> Self:
        rows = [self.hosts, *(step.predicted_compute_s for step in self.steps)]
        rows += [step.column(name) for step in self.steps for name in COLUMNS]
        ranks = [rank for link in self.links for end in link.ends for rank in end or [-1]]
        size = self.plan.cluster.size
        if any(len(row) != size for row in rows) or any(r not in range(size) for r in ranks):
            raise ValueError(f"its figures must be those of the plan's {size} ranks")
        return self


def write_timings(timings: Timings, path: Path) -> None:
    content = {"format": FORMAT, **timings.model_dump(mode="json")}
    write_text(path, json.dumps(content, separators=(",", ":")) + "\n")


def read_timings(path: Path) -> Timings:
    return Timings.parse(without_format(read_json(path), FORMAT, str(path)), str(path))
