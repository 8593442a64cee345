"""One rank's forward and backward passes, in the hardest way that a plan could ask for.

The blocks' calls are made as on a later stage, and each block is run again for its backward pass.
So whatever a family hands from one unit to another, beside the hidden states, goes missing.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from meshfit.runtime.data.batch import Batch
from meshfit.runtime.models.loss import Gradients, cross_entropy_sum
from meshfit.runtime.models.matmuls import Addition
from meshfit.runtime.models.rank_model import RankModel
from meshfit.runtime.models.unit_model import BlockCall


class Step:
    def __init__(self, model: RankModel, state: Mapping[str, Tensor], batch: Batch) -> None:
        self._model, self._state, self._batch = model, state, batch
        whole, self._parameters = model.whole, {}
        for name, cut in model.cuts.items():
            own = torch.empty(cut.shape)
            for box, values in cut.pieces(own.view(-1)):
                values.copy_(box.of(state[name]))
            self._parameters[name] = nn.Parameter(own)
        whole.bind(self._parameters)
        for name, constant in whole.constants(range(len(whole.units))).items():
            constant.copy_(state[name])
        self._gradients: dict[Tensor, Tensor] = {
            p: torch.zeros_like(p) for p in self._parameters.values()
        }
        model.matmuls.sink = self._add

    def _add(self, parameter: Tensor, add: Addition) -> None:
        add(self._gradients[parameter])

    def __call__(self) -> dict[str, Tensor]:
        """This rank's term of the summed loss's gradient, for each whole parameter."""
        model, batch = self._model, self._batch
        embedded, _ = model.embed(batch)
        model.whole.embed_nothing(torch.float32, embedded.device)
        _, calls = model.embed(batch)
        if model.balance:
            model.balance.start_counting()
        with torch.no_grad():
            inputs = [embedded]
            for layer, call in enumerate(calls):
                inputs.append(model.run_block(layer, inputs[-1], call, batch))
        if any(each.shape[2:] != (model.whole.config.hidden_size,) for each in inputs):
            raise ValueError("stages could not send these hidden states")
        if model.balance:
            model.balance.finish_counting()
        gradient = self._back_from_loss(inputs.pop().detach().requires_grad_())
        for layer in reversed(range(len(calls))):
            gradient = self._back_through(layer, inputs.pop(), calls[layer], gradient)
        self._back(0, embedded, gradient)
        return {name: self._in_whole(name) for name in self._parameters}

    def _back_from_loss(self, hidden: Tensor) -> Tensor:
        rows, head = self._model.head_inputs(hidden, self._batch), self._model.head
        of_bias = None if head.bias is None else self._gradients[head.bias]
        gradients = Gradients(1.0, torch.empty_like(rows), self._gradients[head.weight], of_bias)
        cross_entropy_sum(rows, head, self._batch.targets, len(rows) + 1, gradients)
        return self._back(-1, rows, gradients.hidden, hidden)[0]

    def _back_through(self, layer: int, hidden: Tensor, call: BlockCall, above: Tensor) -> Tensor:
        hidden = hidden.detach().requires_grad_()
        output = self._model.run_block(layer, hidden, call, self._batch)
        return self._back(layer + 1, output, above, hidden)[0]

    def _back(
        self, unit: int, output: Tensor, gradient: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        own = [self._parameters[name] for name in self._model.whole.names[unit]]
        found = torch.autograd.grad(output, [*own, *inputs], gradient, allow_unused=True)
        for parameter, each in zip(own, found, strict=False):
            if each is not None:
                self._gradients[parameter].add_(each)
        return found[len(own) :]

    def _in_whole(self, name: str) -> Tensor:
        cut, whole = self._model.cuts[name], torch.zeros_like(self._state[name])
        for box, values in cut.pieces(self._gradients[self._parameters[name]].view(-1)):
            box.of(whole).copy_(values)
        return whole
