"""Matmuls with weights. Their backward hands over the weight's gradient as work still to do.

So that gradient is added straight into the store, and a zero-bubble schedule can put it off.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from meshfit.runtime.models.compiling import compiled, uncompiled
from meshfit.runtime.models.function import Function
from meshfit.runtime.models.tape import Tape
from meshfit.runtime.parallel.exchange import STAY, Exchange

# Adds a gradient to the fp32 buffer that it is given.
Addition = Callable[[Tensor], object]
Sink = Callable[[Tensor, Addition], None]

# What follows a weight's name in those of its adapters.
SIDES = ("_lora_A", "_lora_B")
# A grouped matmul needs each row to start at a multiple of this.
_GROUPED_ALIGNMENT_BYTES = 16
# An 8-bit one needs the weight's sides to be multiples of this.
_FP8_ALIGNMENT = 16


def output_dim(module: nn.Module) -> int | None:
    """Of a linear layer's weight. None for any other module, a subclass included."""
    dims: dict[type, int] = {nn.Linear: 0, Conv1D: 1}
    return dims.get(type(module))


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)


def adapters_of(module: nn.Module, weight: str) -> tuple[Tensor | None, Tensor | None]:
    return getattr(module, weight + SIDES[0], None), getattr(module, weight + SIDES[1], None)


class Products(NamedTuple):
    """A linear layer's three, where its weight is [outputs, inputs]."""

    output: Callable[[Tensor, Tensor], Tensor]  # From the rows and the weight.
    of_inputs: Callable[[Tensor, Tensor], Tensor]  # From the gradient and the weight.
    add_of_weight: Callable[[Tensor, Tensor, Tensor], None]  # To a total: the gradient, the rows.


PLAIN = Products(
    functional.linear, torch.mm, lambda total, gradient, rows: add_product(total, gradient.T, rows)
)


def fp8_products(compiles: bool) -> Products:
    """Uncompiled, each cast makes several passes over its tensor."""
    from meshfit.runtime.models import fp8

    products = Products(fp8.output, fp8.of_inputs, fp8.add_of_weight)
    return Products._make(map(compiled, products)) if compiles else products


class Matmuls:
    def __init__(self, tape: Tape, adapter_scale: float, products: Products = PLAIN) -> None:
        self.tape, self.adapter_scale, self._products = tape, adapter_scale, products
        self.sink: Sink  # Set before each backward pass.

    def products(self, rows: Tensor, weight: Tensor) -> Products:
        aligned = len(rows) and not any(side % _FP8_ALIGNMENT for side in weight.shape)
        return self._products if aligned else PLAIN

    def take_over(self, module: nn.Module, then: Exchange = STAY) -> None:
        """Of a linear layer. `then` comes between its product and its bias."""

        def forward(inputs: Tensor) -> Tensor:
            transposed, adapters = output_dim(module) == 1, adapters_of(module, "weight")
            return _Linear.of(inputs, module.weight, module.bias, adapters, transposed, then, self)

        module.forward = uncompiled(forward)

    def grouped(self, rows: Tensor, weights: Tensor, ends: Tensor, transposed: bool) -> Tensor:
        """The rows up to `ends[i]` meet `weights[i]`: [outputs, inputs], unless `transposed`."""
        return _Grouped.of(rows, weights, ends, transposed, self)


class _Linear(Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        adapters: tuple[Tensor, Tensor] | tuple[None, None],
        transposed: bool,
        then: Exchange,
        matmuls: Matmuls,
    ) -> Tensor:
        def compute() -> Tensor:
            rows, (down, up) = _rows(inputs), adapters
            product = matmuls.products(rows, weight).output(rows, _by_output(weight, transposed))
            if down is not None and up is not None:
                product.addmm_(rows @ down.T, up.T, alpha=matmuls.adapter_scale)
            # Not a view, which autograd would forbid a model to change in place.
            product = then.there(product.view(*inputs.shape[:-1], product.shape[1]).detach())
            return product if bias is None else product.add_(bias)

        ctx.save_for_backward(inputs)
        ctx.rest = weight, *adapters, transposed, then, matmuls
        return matmuls.tape.keep_every_other(compute)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (inputs,) = gradients, ctx.saved_tensors
        weight, down, up, transposed, then, matmuls = ctx.rest
        of_bias = _rows(gradient).sum(0) if ctx.needs_input_grad[2] else None
        gradient = then.back(gradient)
        rows, of_rows = _rows(inputs), _rows(gradient)
        products = matmuls.products(rows, weight)

        def add(total: Tensor) -> None:
            products.add_of_weight(_by_output(total, transposed), of_rows, rows)

        if weight.requires_grad:
            matmuls.sink(weight, add)
        of_inputs = products.of_inputs(of_rows, _by_output(weight, transposed))
        if down is not None:
            thin = (rows @ down.T).mul_(matmuls.adapter_scale)
            of_thin = (of_rows @ up).mul_(matmuls.adapter_scale)
            matmuls.sink(up, partial(add_product, left=of_rows.T, right=thin))
            matmuls.sink(down, partial(add_product, left=of_thin.T, right=rows))
            of_inputs.addmm_(of_thin, down)
        return of_inputs.view(inputs.shape), None, of_bias, None, None, None, None


def _by_output(weight: Tensor, transposed: bool) -> Tensor:
    return weight.detach().T if transposed else weight.detach()


def _rows(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1, tensor.shape[-1])


class _Grouped(Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weights: Tensor, ends: Tensor, transposed: bool, matmuls: Matmuls
    ) -> Tensor:
        ctx.save_for_backward(rows, ends)
        ctx.rest = weights, transposed, matmuls
        right = weights if transposed else weights.mT
        return matmuls.tape.keep_every_other(partial(grouped_product, rows, right, ends))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient, (rows, ends) = gradients[0].contiguous(), ctx.saved_tensors
        weights, transposed, matmuls = ctx.rest
        left, right = (rows.detach(), gradient) if transposed else (gradient, rows.detach())
        if weights.requires_grad:
            matmuls.sink(weights, partial(add_grouped, left=left, right=right, ends=ends))
        of_rows = grouped_product(gradient, weights.mT if transposed else weights, ends)
        return of_rows, None, None, None, None


def grouped_product(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Any rows beyond the last end are left unwritten."""
    if _has_grouped_kernel(rows, weights.shape[2]):
        return functional.grouped_mm(rows.contiguous(), weights, offs=ends)
    product = rows.new_empty(len(rows), weights.shape[2])
    for group, run in _groups(ends):
        torch.mm(rows[run], weights[group], out=product[run])
    return product


def add_grouped(total: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
    # In fp32 each group adds its product in place, and no whole gradient is made.
    if left.dtype != total.dtype and _has_grouped_kernel(left, right.shape[1]):
        product = functional.grouped_mm(left.T, right, offs=ends)
        # Some GPUs' kernels leave the product of a group without rows unwritten.
        empty = ends.diff(prepend=ends.new_zeros(1)) == 0
        total.add_(product.masked_fill_(empty[:, None, None], 0))
        return
    for group, run in _groups(ends):
        add_product(total[group], left[run].T, right[run])


def _has_grouped_kernel(rows: Tensor, outputs: int) -> bool:
    widths = (rows.shape[1], outputs)
    if not len(rows) or any(n * rows.dtype.itemsize % _GROUPED_ALIGNMENT_BYTES for n in widths):
        return False
    return not rows.is_cuda or torch.cuda.get_device_capability(rows.device) >= (8, 0)


def _groups(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """Those that have any rows."""
    runs = enumerate(itertools.pairwise([0, *ends.tolist()]))
    return ((group, slice(start, stop)) for group, (start, stop) in runs if start < stop)
