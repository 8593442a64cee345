"""A linear layer's three products in 8 bits, by torchao's recipe of one scale for each tensor.

Inputs and weights are cast to e4m3, and gradients to the wider-ranging e5m2. torchao's own layer
would hand autograd the weight's gradient, which here goes straight into the store.
"""

import torch
from torch import Tensor
from torchao.float8 import GemmInputRole, LinearMMConfig, ScaledMMConfig
from torchao.float8.config import e4m3_dtype, e5m2_dtype
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic

# Where the tokens are summed over, they are padded to what the kernels need.
_CONFIG = LinearMMConfig(
    output=ScaledMMConfig(use_fast_accum=True), grad_weight=ScaledMMConfig(pad_inner_dim=True)
)


def output(rows: Tensor, weight: Tensor) -> Tensor:
    return torch.mm(_cast(rows, GemmInputRole.INPUT), _cast(weight, GemmInputRole.WEIGHT).t())


def of_inputs(gradient: Tensor, weight: Tensor) -> Tensor:
    narrow = _cast(gradient, GemmInputRole.GRAD_OUTPUT)
    return torch.mm(narrow, _cast(weight, GemmInputRole.WEIGHT))


def add_of_weight(total: Tensor, gradient: Tensor, rows: Tensor) -> None:
    narrow = _cast(gradient, GemmInputRole.GRAD_OUTPUT)
    total.add_(torch.mm(narrow.t(), _cast(rows, GemmInputRole.INPUT)))


def _cast(values: Tensor, role: GemmInputRole) -> Tensor:
    dtype = e5m2_dtype if role is GemmInputRole.GRAD_OUTPUT else e4m3_dtype
    narrow: Tensor = hp_tensor_to_float8_dynamic(values, dtype, _CONFIG, gemm_input_role=role)
    return narrow
