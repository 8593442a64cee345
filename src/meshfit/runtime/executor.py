"""Interprets a schedule table: one rank's forward and backward passes, unit by unit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from meshfit.runtime.batch import Batch
from meshfit.runtime.loss import Gradients, cross_entropy_sum
from meshfit.runtime.model import BlockCall, UnitModel
from meshfit.runtime.parallel.data import Wait, nothing_to_wait_for
from meshfit.runtime.store import StateStore
from meshfit.training.plan import EMBEDDING, Plan
from meshfit.training.price.setting import Setting
from meshfit.training.price.unit_time import loss_chunk_tokens
from meshfit.training.schedule import Do, Op


@dataclass
class _Flow:
    """One micro-batch on its way through the units and back."""

    batch: Batch
    calls: list[BlockCall]
    # The last unit's output on the way up, and the gradient of the next one's on the way down.
    carried: Tensor
    # Each unit's input, and its output unless it is to be recomputed.
    inputs: dict[int, Tensor] = field(default_factory=dict)
    outputs: dict[int, Tensor] = field(default_factory=dict)


class Executor:
    def __init__(self, plan: Plan, model: UnitModel, store: StateStore) -> None:
        self._model, self._store, self._head = model, store, plan.head
        self._recomputed = plan.stages[0].recomputed_units
        self._chunk_tokens = loss_chunk_tokens(Setting.of(plan), plan.model.vocab)

    def run(
        self,
        table: Sequence[Op],
        batches: Sequence[Batch | None],
        scale: float | None = None,
        update: Callable[[Tensor], None] | None = None,
    ) -> Tensor:
        """Returns the summed loss of this rank's tokens, which `update` is also given.

        The gradients are those of `scale` times that sum; without a scale there are none. A
        micro-batch of None computes nothing, but still joins every collective.
        """
        units = self._store.units
        loss = torch.zeros((), device=units[0].master.device)
        flows: dict[int, _Flow] = {}
        wait_for_reduction: Wait = nothing_to_wait_for
        for do, index, unit in table:
            batch = batches[index]
            if do is Do.GATHER:
                units[unit].gather()
            elif do is Do.RELEASE:
                units[unit].release()
            elif do is Do.REDUCE:
                wait_for_reduction()
                wait_for_reduction = units[unit].reduce()
                if unit == EMBEDDING:  # The turn is over, and the next may reuse any buffer.
                    wait_for_reduction()
                    wait_for_reduction = nothing_to_wait_for
            elif do in (Do.FORWARD, Do.BACKWARD):
                units[unit].wait_for_weights()
                if batch is not None:
                    loss += self._compute(do, unit, flows, index, batch, scale)
            elif do is Do.UPDATE and update is not None:
                update(loss)
            else:
                raise NotImplementedError(f"the executor cannot {do.name.lower()} here")
        return loss

    def _compute(
        self,
        do: Do,
        unit: int,
        flows: dict[int, _Flow],
        index: int,
        batch: Batch,
        scale: float | None,
    ) -> Tensor | float:
        training = scale is not None
        with torch.set_grad_enabled(training):
            if unit == self._head:
                # Training leaves the loss to the backward operation, so no logits are kept.
                if training != (do is Do.BACKWARD):
                    return 0.0
                return self._run_head(flows[index] if training else flows.pop(index), scale)
            if do is Do.BACKWARD:
                self._backward(flows.pop(index) if unit == EMBEDDING else flows[index], unit)
            elif unit == EMBEDDING:
                hidden, calls = self._model.embed(batch.ids, batch.positions, batch.documents)
                flows[index] = _Flow(batch, calls, hidden, outputs={EMBEDDING: hidden})
            else:
                self._forward(flows[index], unit, training)
        return 0.0

    def _forward(self, flow: _Flow, unit: int, training: bool) -> None:
        # Each unit has a graph of its own, so the table alone decides when its backward runs.
        hidden = flow.carried.detach().requires_grad_(training)
        keeps_graph = training and unit not in self._recomputed
        with torch.set_grad_enabled(keeps_graph):
            flow.carried = self._model.run_block(unit - 1, hidden, flow.calls[unit - 1])
        if training:
            flow.inputs[unit] = hidden
        if keeps_graph:
            flow.outputs[unit] = flow.carried

    def _backward(self, flow: _Flow, unit: int) -> None:
        hidden, output = flow.inputs.pop(unit, None), flow.outputs.pop(unit, None)
        if output is None:
            assert hidden is not None
            output = self._model.run_block(unit - 1, hidden, flow.calls[unit - 1])
        self._backpropagate(flow, unit, output, flow.carried, hidden)

    def _run_head(self, flow: _Flow, scale: float | None) -> Tensor:
        model, batch = self._model, flow.batch
        hidden = flow.carried.detach().requires_grad_(scale is not None)
        normed = model.final_norm(hidden.squeeze(0).index_select(0, batch.labelled))
        weight, gradients = model.output.weight, None
        if scale is not None:
            gradients = Gradients(scale, torch.empty_like(normed), self._store.gradient_of(weight))
        loss = cross_entropy_sum(
            normed, weight, batch.targets, self._chunk_tokens, model.logit_cap, gradients
        )
        if gradients is not None:
            self._backpropagate(flow, self._head, normed, gradients.hidden, hidden)
        return loss

    def _backpropagate(
        self, flow: _Flow, unit: int, output: Tensor, gradient: Tensor, hidden: Tensor | None
    ) -> None:
        """Adds the parameters' gradients to the store, and carries that of `hidden` on."""
        parameters = self._store.parameters[unit]
        sources = parameters if hidden is None else [*parameters, hidden]
        found = torch.autograd.grad(output, sources, gradient, allow_unused=True)
        for parameter, each in zip(parameters, found, strict=False):
            self._store.accumulate(parameter, each)
        if hidden is not None:
            flow.carried = found[-1]
