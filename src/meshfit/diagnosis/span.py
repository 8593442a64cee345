"""The latest steps that are enough to judge by, as arrays of [steps, ranks]."""

import numpy as np
from numpy.typing import NDArray

from meshfit.diagnosis.timings import BLOCKED, COLUMNS, Timings

Array = NDArray[np.float64]

WINDOWS = 3
LEAST_STEPS = 3  # For a verdict.
# A span that has both outlasts a passing disturbance.
_ENOUGH_STEPS, _ENOUGH_S = 15, 20.0


class Span:
    def __init__(self, timings: Timings) -> None:
        self.timings, self.plan = timings, timings.plan
        steps = timings.steps[1:] or timings.steps  # The first warms up.
        lasted_s = np.cumsum([step.step_s for step in reversed(steps)])
        count = max(_ENOUGH_STEPS, int(np.searchsorted(lasted_s, _ENOUGH_S)) + 1)
        self.steps, self.is_full = steps[-count:], count <= len(steps)
        self.step_s: Array = np.array([step.step_s for step in self.steps])
        self.measured: dict[str, Array] = {
            name: np.array([step.column(name) for step in self.steps]) for name in COLUMNS
        }
        self.predicted_compute_s: Array = np.array([s.predicted_compute_s for s in self.steps])
        self.blocked_s: Array = np.sum([self.measured[name] for name in BLOCKED], axis=0)
        self.working = self.plan.ranks

    def predicted(self, name: str) -> Array:
        return np.array([step.predicted.get(name, 0.0) for step in self.steps])

    def transfer_s(self) -> Array:
        """The rank of a stage that comes last to its transfers waits for no one.

        So the least that any of them is held up is the transfers' own time, and the rest is
        waiting. A pipeline's bubbles cannot be told from its sends, and count as waiting.
        """
        inside = np.sum([self.measured[n] for n in ("tensor", "context", "expert", "data")], axis=0)
        transfer_s: Array = np.zeros_like(inside)
        for stage in self.plan.stages:
            ranks = list(stage.ranks)
            transfer_s[:, ranks] = inside[:, ranks].min(axis=1, keepdims=True)
        return transfer_s


def throughout(values: Array) -> Array:
    """The least of the medians in consecutive windows of steps, so no burst can raise it."""
    windows = np.array_split(values, min(WINDOWS, len(values)))
    least: Array = np.min([np.median(window, axis=0) for window in windows], axis=0)
    return least
