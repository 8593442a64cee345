"""autograd's `Function`, with a call that has a type."""

import torch
from torch import Tensor


class Function(torch.autograd.Function):
    @classmethod
    def of(cls, *inputs: object) -> Tensor:
        result: Tensor = cls.apply(*inputs)  # type: ignore[no-untyped-call]
        return result
