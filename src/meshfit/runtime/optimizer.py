"""AdamW, fused, on the slices that this rank holds."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from meshfit.runtime.store import ALIGNMENT, StateStore
from meshfit.training.recipe import BETAS, EPSILON, Recipe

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
    units = [unit for unit in store.units if len(unit.master)]
    device = store.units[0].master.device
    shrink = (grad_norm + _CLIP_EPSILON) / recipe.clip if recipe.clip else 1.0
    adamw(
        params=[unit.master for unit in units],
        grads=[unit.gradient for unit in units],
        exp_avgs=[unit.exp_avg for unit in units],
        exp_avg_sqs=[unit.exp_avg_sq for unit in units],
        max_exp_avg_sqs=[],
        state_steps=list(torch.full((len(units),), step - 1.0, device=device)),
        fused=True,
        # The kernel divides by this as it reads, which saves a pass over the gradients.
        grad_scale=torch.tensor(shrink, device=device) if shrink > 1 else None,
        amsgrad=False,
        beta1=BETAS[0],
        beta2=BETAS[1],
        lr=lr,
        weight_decay=recipe.weight_decay,
        eps=EPSILON,
        maximize=False,
    )
    for unit in store.units:
        unit.clear_gradient()
        unit.master_changed()
