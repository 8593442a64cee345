"""The gradients' norm, and the update of the slices that this rank holds."""

import torch
from torch import Tensor

from meshfit.runtime.adamw import AdamState, adamw_step
from meshfit.runtime.store import ALIGNMENT, StateStore
from meshfit.training.recipe import Recipe

_CLIP_EPSILON = 1e-6  # As in torch.nn.utils.clip_grad_norm_.


def own_squared_norm(store: StateStore) -> Tensor:
    """This replica's term of the gradients' squared norm."""
    # Short rows first: one running fp32 sum over millions of values loses three digits.
    rows = (
        unit.gradient[unit.own if not unit.level else slice(None)].view(-1, ALIGNMENT)
        for unit in store.units
    )
    sums = [torch.linalg.vector_norm(part, dim=1).square().sum() for part in rows]
    return torch.stack(sums).sum()


def apply_update(store: StateStore, recipe: Recipe, step: int, lr: float, grad_norm: float) -> None:
    """Clips, updates, and leaves the gradients at zero for the next step."""
    states = [
        AdamState(unit.master, unit.gradient, unit.exp_avg, unit.exp_avg_sq)
        for unit in store.units
        if len(unit.master)
    ]
    shrink = (grad_norm + _CLIP_EPSILON) / recipe.clip if recipe.clip else 1.0
    adamw_step(states, step, lr, recipe.weight_decay, shrink)
    for unit in store.units:
        unit.clear_gradient()
        unit.master_changed()
