"""A second warm-up, for a resumed run whose new schedule would make the learning rate jump up."""

import math
from typing import NamedTuple

from meshfit.training.recipe import BETAS, Recipe
from meshfit.values import Count, Index, NonNegative, Value

# Adam's second moment averages over about this many steps, and has adapted after them.
_USUAL_STEPS = round(1 / (1 - BETAS[1]))
_ROUNDING = 1e-9


class Rewarmup(Value):
    """A linear rise from the rate of a checkpoint's step to the rate of the schedule."""

    after_step: Index
    from_lr: NonNegative
    steps: Count

    def applied(self, step: int, scheduled_lr: float) -> float:
        """Returns the rate of `step`. As in any warm-up, the first has the starting rate."""
        share = (step - 1 - self.after_step) / self.steps
        if share >= 1 or scheduled_lr <= self.from_lr:
            return scheduled_lr
        return self.from_lr + (scheduled_lr - self.from_lr) * share


class RateSchedule(NamedTuple):
    """Everything that sets the learning rate of each step."""

    recipe: Recipe
    steps: int
    rewarmup: Rewarmup | None = None

    def lr_at(self, step: int) -> float:
        lr = self.recipe.lr_at(step, self.steps)
        return self.rewarmup.applied(step, lr) if self.rewarmup else lr


def rewarmup_after(done: int, old: RateSchedule, new: RateSchedule) -> Rewarmup | None:
    """Returns the warm-up of a run that took `done` steps under `old`, and goes on under `new`."""
    last_lr, next_lr = old.lr_at(done), new.lr_at(done + 1)
    is_unchanged = math.isclose(next_lr, old.recipe.lr_at(done + 1, old.steps), rel_tol=_ROUNDING)
    if is_unchanged or done >= new.steps:
        return old.rewarmup
    # A run that is still in a warm-up was about to rise anyway.
    if next_lr <= max(last_lr, old.lr_at(done + 1)) * (1 + _ROUNDING):
        return None
    usual = max(_USUAL_STEPS, new.recipe.warmup_length(new.steps))
    steps = max(2, min(usual, math.ceil((new.steps - done) / 2)))
    return Rewarmup(after_step=done, from_lr=last_lr, steps=steps)
