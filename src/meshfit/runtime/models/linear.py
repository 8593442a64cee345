"""The blocks' linear layers, with their adapters, as one operator that the compiler leaves whole.

The operator finds its weights through a handle, and gives their gradients to the sink. A compiled
graph therefore sees neither, and works alike under every ZeRO level, tier and schedule.
"""

import itertools
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from meshfit.runtime.models.compiling import uncompiled
from meshfit.runtime.models.function import Function
from meshfit.runtime.models.handles import new_handle, owner_of
from meshfit.runtime.models.matmuls import SIDES, Matmuls, adapters_of, output_dim, spanning
from meshfit.runtime.models.overrides import override_forward
from meshfit.runtime.parallel.exchange import STAY, Exchange

# The children of one module that read the same input, in the order in which they are called.
_MERGED_CHILDREN = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class Projection:
    """One matmul, for a linear layer or for several whose weights lie side by side in memory.

    `reduction` sums the product over the tensor ranks before the bias is added, and leaves each
    rank one of `token_shares` shares of the tokens.
    """

    def __init__(
        self,
        layers: Sequence[nn.Module],
        matmuls: Matmuls,
        reduction: Exchange = STAY,
        token_shares: int = 1,
        compiles: bool = True,
    ) -> None:
        self._layers: Sequence[Any] = layers
        self.matmuls, self._reduction, self._token_shares = matmuls, reduction, token_shares
        self._output_dim, self._compiles = output_dim(layers[0]), compiles
        self._handle = new_handle(self)

    def __call__(self, inputs: Tensor) -> Tensor:
        # The compiler would drop a backward operator whose result no one reads.
        is_read = inputs.requires_grad or not torch.is_grad_enabled()
        if not (torch.compiler.is_compiling() and self._compiles and is_read):
            return self._eagerly(inputs)
        outputs = sum(layer.weight.shape[self._output_dim] for layer in self._layers)
        product: Tensor = _linear(inputs, self._handle, outputs, self._token_shares)
        return product

    @uncompiled
    def _eagerly(self, inputs: Tensor) -> Tensor:
        first = self._layers[0]
        trained = first.weight if first.weight.requires_grad else adapters_of(first, "weight")[0]
        return _Linear.of(inputs, trained, self)

    def forward(self, inputs: Tensor, compiled: bool = False) -> Tensor:
        return self.matmuls.tape.keep_every_other(self, lambda: self._product(inputs), compiled)

    def backward(self, gradient: Tensor, inputs: Tensor) -> Tensor:
        """Returns the gradient of the inputs, and gives the sink those of the parameters."""
        matmuls, first, rows = self.matmuls, self._layers[0], _rows(inputs)
        if first.bias is not None and first.bias.requires_grad:
            of_biases = _rows(gradient).sum(0, dtype=torch.float32).split(self._widths)
            for layer, of_bias in zip(self._layers, of_biases, strict=True):
                matmuls.sink(layer.bias, partial(Tensor.add_, other=of_bias))
        gradient = _rows(self._reduction.back(gradient))
        of_rows, add = matmuls.products(rows, self._weight).backward(gradient, rows, self._weight)
        if first.weight.requires_grad:
            matmuls.sink(first.weight, lambda total: add(self._as_weight(total)))
        if self._adapters:
            self._backward_through_adapters(gradient, rows, of_rows)
        return of_rows.view(inputs.shape)

    def _product(self, inputs: Tensor) -> Tensor:
        matmuls, rows = self.matmuls, _rows(inputs)
        product = matmuls.products(rows, self._weight).forward(rows, self._weight)
        if self._adapters:
            down, ups = self._adapters
            thins = (rows @ down.T).chunk(len(ups), dim=1)
            for part, thin, up in zip(product.split(self._widths, 1), thins, ups, strict=True):
                part.addmm_(thin, up.T, alpha=matmuls.adapter_scale)
        # Detached, it is not a view, which autograd would forbid a model to change in place.
        product = product.view(*inputs.shape[:-1], product.shape[1]).detach()
        product = self._reduction.there(product)
        if self._layers[0].bias is None:
            return product
        biases = [layer.bias.detach() for layer in self._layers]
        return product.add_(torch.cat(biases) if len(biases) > 1 else biases[0])

    def _backward_through_adapters(self, gradient: Tensor, rows: Tensor, of_rows: Tensor) -> None:
        assert self._adapters
        (down, ups), matmuls, scale = self._adapters, self.matmuls, self.matmuls.adapter_scale
        thin = rows @ down.T
        of_thin = torch.empty_like(thin)
        parts = gradient.split(self._widths, 1), thin.chunk(len(ups), 1), of_thin.chunk(len(ups), 1)
        for layer, up, part, own, of_own in zip(self._layers, ups, *parts, strict=True):
            torch.mm(part, up, out=of_own)
            matmuls.add_later(getattr(layer, "weight" + SIDES[1]), part.T, own, scale)
        of_rows.addmm_(of_thin, down, alpha=scale)
        first_down = getattr(self._layers[0], "weight" + SIDES[0])
        matmuls.add_later(first_down, of_thin.T, rows, scale)

    @cached_property
    def _widths(self) -> list[int]:
        return [layer.weight.shape[self._output_dim] for layer in self._layers]

    @cached_property
    def _weight(self) -> Tensor:
        return self._as_weight(self._layers[0].weight.detach())

    def _as_weight(self, first: Tensor) -> Tensor:
        """From the first layer's weight or gradient, to all the layers' as [outputs, inputs]."""
        return first.T if self._output_dim else spanning(first, sum(self._widths))

    @cached_property
    def _adapters(self) -> tuple[Tensor, list[Tensor]] | None:
        """The layers' A matrices as one, and each one's B."""
        downs, ups = zip(*(adapters_of(layer, "weight") for layer in self._layers), strict=True)
        if downs[0] is None:
            return None
        return spanning(downs[0].detach(), sum(map(len, downs))), [up.detach() for up in ups]


class MergedProjections:
    """Computes several layers' outputs when the first is called, and hands out the others later.

    Once a layer has been called with another input, or out of turn, each computes its own.
    """

    def __init__(self, layers: Sequence[nn.Module], matmuls: Matmuls) -> None:
        self._layers: Sequence[Any] = layers
        self._merged, self._merges = Projection(layers, matmuls), True
        self._inputs: Tensor | None = None
        self._outputs: Sequence[Tensor] = ()

    def output(self, index: int, inputs: Tensor) -> Tensor:
        if index and inputs is not self._inputs:
            self._merges, self._inputs, self._outputs = False, None, ()
        if not self._merges:
            alone: Tensor = self._layers[index].projection(inputs)
            return alone
        if index == 0:
            widths = [layer.weight.shape[0] for layer in self._layers]
            # Unlike those of `split`, these parts may be changed in place.
            parts = self._merged(inputs).unsafe_split_with_sizes(widths, -1)
            self._inputs, self._outputs = inputs, parts
        output = self._outputs[index]
        if index == len(self._layers) - 1:
            self._inputs, self._outputs = None, ()
        return output


def take_over_linear_layers(blocks: nn.Module, matmuls: Matmuls) -> None:
    for module in blocks.modules():
        if output_dim(module) is not None:
            override_forward(module, _project, projection=Projection([module], matmuls))


def merge_projections(blocks: nn.Module, matmuls: Matmuls) -> None:
    """Merges q, k and v, and gate and up, wherever the state store has put them side by side."""
    for module, names in itertools.product(blocks.modules(), _MERGED_CHILDREN):
        layers: list[Any] = [getattr(module, name, None) for name in names]
        if _can_merge(layers):
            merged = MergedProjections(layers, matmuls)
            for index, layer in enumerate(layers):
                override_forward(layer, _project_merged, merged=merged, merged_index=index)


def _project(layer: Any, inputs: Tensor) -> Any:
    return layer.projection(inputs)


def _project_merged(layer: Any, inputs: Tensor) -> Any:
    return layer.merged.output(layer.merged_index, inputs)


def memory_order(name: str) -> tuple[bool, bool]:
    """A sorting key for a unit's parameters, which brings together those that can be merged."""
    return name.endswith(".bias"), name.endswith(SIDES[1])


def _can_merge(layers: Sequence[Any]) -> bool:
    if any(output_dim(layer) != 0 for layer in layers):
        return False
    downs = [adapters_of(layer, "weight")[0] for layer in layers]
    kinds = {(layer.bias is None, down is None) for layer, down in zip(layers, downs, strict=True)}
    alike = len(kinds) == 1
    weights = [layer.weight for layer in layers]
    return alike and _are_adjacent(weights) and (downs[0] is None or _are_adjacent(downs))


def _are_adjacent(matrices: Sequence[Any]) -> bool:
    return all(
        one.untyped_storage() is other.untyped_storage()
        and one.storage_offset() + one.numel() == other.storage_offset()
        and one.shape[1] == other.shape[1]
        for one, other in itertools.pairwise(matrices)
    )


def _rows(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1, tensor.shape[-1])


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, trained: Tensor | None, projection: Projection) -> Tensor:
        """`trained` makes autograd run the backward pass even if the inputs need no gradient."""
        ctx.save_for_backward(inputs)
        ctx.projection = projection
        return projection.forward(inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.projection.backward(*gradients, *ctx.saved_tensors), None, None


@torch.library.custom_op("meshfit::linear", mutates_args=())
def _linear(inputs: Tensor, handle: Tensor, outputs: int, token_shares: int) -> Tensor:
    projection: Projection = owner_of(handle)
    return projection.forward(inputs, compiled=True)


@torch.library.custom_op("meshfit::linear_backward", mutates_args=())
def _linear_backward(gradient: Tensor, inputs: Tensor, handle: Tensor) -> Tensor:
    projection: Projection = owner_of(handle)
    if projection.matmuls.defers:  # Compiled code reuses the memory of both before they are read.
        gradient, inputs = gradient.clone(), inputs.clone()
    return projection.backward(gradient, inputs)


@_linear.register_fake
def _(inputs: Tensor, handle: Tensor, outputs: int, token_shares: int) -> Tensor:
    *leading, tokens, _ = inputs.shape
    return inputs.new_empty(*leading, tokens // token_shares, outputs)


@_linear_backward.register_fake
def _(gradient: Tensor, inputs: Tensor, handle: Tensor) -> Tensor:
    return inputs.new_empty(inputs.shape)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
    return _linear_backward(gradient, *ctx.saved_tensors), None, None, None


_linear.register_autograd(_differentiate, setup_context=_save_inputs)
