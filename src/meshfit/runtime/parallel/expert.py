"""Expert parallelism: tokens travel to the ranks that have their experts, and none is dropped.

The experts' ranks are attention's, seen as another grid (Liu et al., 2025). Each comes with
tokens of its own. Shapes: T tokens, A experts for each, H the hidden size.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from meshfit.runtime.cut import Cut
from meshfit.runtime.matmuls import Matmuls
from meshfit.runtime.model import UnitModel
from meshfit.runtime.parallel.exchange import Exchange, dealing, gathering, reordering
from meshfit.runtime.parallel.mesh import Mesh
from meshfit.runtime.parallel.tensor import TensorAxis
from meshfit.units import even_runs


def holds_experts(module: nn.Module) -> bool:
    """Whether it is written to transformers' interface for experts, with nothing after them."""
    return hasattr(module, "has_gate") and not getattr(module, "has_post_expert_norm", False)


class _Route(NamedTuple):
    """From rows in the order of their experts to this rank's experts' rows, in that order."""

    legs: tuple[Exchange, ...]
    counts: Tensor  # The rows of each of this rank's experts.


class ExpertAxis:
    def __init__(self, model: UnitModel, mesh: Mesh, tensor: TensorAxis) -> None:
        self._group, self._split = mesh.expert, mesh.expert_tensor
        self._peers, self._tensor = mesh.group("expert peers"), tensor
        self._modules: dict[str, Any] = {
            name: module for name, module in model.module.named_modules() if holds_experts(module)
        }

    def cuts(self) -> dict[str, Cut]:
        return {
            f"{name}.{child}": self._cut(module, child, parameter.shape)
            for name, module in self._modules.items()
            for child, parameter in module.named_parameters()
        }

    def _cut(self, module: Any, name: str, shape: torch.Size) -> Cut:
        cut = Cut.of(shape).along(0, even_runs(shape[0], self._group.size)[self._group.index])
        if self._split.size == 1:
            return cut
        dim = 1 + ((name == "down_proj") != module.is_transposed)
        sections = 2 if name == "gate_up_proj" else 1
        width = shape[dim] // sections
        own = even_runs(width, self._split.size)[self._split.index]
        runs = (range(i * width + own.start, i * width + own.stop) for i in range(sections))
        return cut.along(dim, *runs)

    def install(self, matmuls: Matmuls) -> None:
        """Before the modules' weights are cut."""
        for module in self._modules.values():
            module.forward = partial(self._forward, module, len(module.down_proj), matmuls)

    def _forward(
        self,
        module: Any,
        experts: int,
        matmuls: Matmuls,
        hidden_states: Tensor,  # [T, H]
        top_k_index: Tensor,  # [T, A]
        top_k_weights: Tensor,  # [T, A]
    ) -> Tensor:
        own = self._tensor.to_own
        hidden, chosen, weights = own(hidden_states), own(top_k_index), own(top_k_weights)
        ids = chosen.flatten()
        order = ids.argsort(stable=True)
        route = self._route(ids.new_zeros(experts).scatter_add_(0, ids, torch.ones_like(ids)))
        rows = hidden.index_select(0, order // chosen.shape[1])
        for leg in route.legs:
            rows = leg(rows)
        rows = _run_experts(module, rows, route.counts, matmuls)
        for leg in reversed((reordering(order), *route.legs)):
            rows = leg.reverse(rows)
        mixed = (rows.unflatten(0, chosen.shape) * weights[..., None]).sum(1)
        return self._tensor.from_own(mixed.to(hidden.dtype))

    def _route(self, counts: Tensor) -> _Route:
        """`counts` are this rank's rows for each of all the experts."""
        if self._peers.size == 1:
            return _Route((), counts)
        group, split = self._group, self._split
        shares = even_runs(len(counts), group.size)
        own = slice(shares[group.index].start, shares[group.index].stop)
        # [the expert's tensor position, the sender's expert position, expert]
        table = (
            gathering(self._peers)
            .there(counts[None])
            .unflatten(0, (group.size, -1))
            .transpose(0, 1)
        )
        known = table.cpu().numpy()  # Only here in a layer does the host wait for the device.
        sent = [int(known[split.index, group.index, run.start : run.stop].sum()) for run in shares]
        coming = known[:, :, own].sum(2)
        arriving = table[:, :, own]
        experts = torch.arange(arriving.shape[2], device=counts.device).repeat(self._peers.size)
        ids = experts.repeat_interleave(arriving.flatten(), output_size=int(coming.sum()))
        legs = (
            dealing(group, sent, coming[split.index].tolist()),
            gathering(split, coming.sum(1).tolist()),
            reordering(ids.argsort(stable=True)),
        )
        return _Route(legs, arriving.sum((0, 1)))


def _run_experts(module: Any, rows: Tensor, counts: Tensor, matmuls: Matmuls) -> Tensor:
    ends = counts.cumsum(0, dtype=torch.int32)

    def project(inputs: Tensor, name: str) -> Tensor:
        product = matmuls.grouped(inputs, getattr(module, name), ends, module.is_transposed)
        if not module.has_bias:
            return product
        biases: Tensor = getattr(module, f"{name}_bias")
        return product + biases.repeat_interleave(counts, dim=0, output_size=len(inputs))

    if module.has_gate:
        return project(module._apply_gate(project(rows, "gate_up_proj")), "down_proj")
    return project(module.act_fn(project(rows, "up_proj")), "down_proj")
