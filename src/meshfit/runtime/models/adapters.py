"""LoRA (Hu et al., 2021): beside each of the blocks' matrices W, two thin ones, for W + s B A.

A is [rank, inputs] and B is [outputs, rank]; for experts each has a first dimension of those.
Each is cut as the side of W that it meets, and is whole on its other side.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from meshfit.runtime.models.matmuls import SIDES, output_dim
from meshfit.runtime.models.unit_model import UnitModel
from meshfit.runtime.parallel.expert import holds_experts
from meshfit.runtime.states.cut import Box, Cut, Shared, among
from meshfit.training.recipe import derived_seed

_ROUTERS = {"gate", "router", "shared_expert_gate"}
# peft refuses these families' `out_proj`, whose fused kernels would ignore its adapter.
_FUSED_OUTPUT = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


class Target(NamedTuple):
    module: nn.Module
    transposed: bool  # Its inputs come before its outputs.


class Adapters:
    def __init__(self, model: UnitModel, rank: int, alpha: float | None) -> None:
        self.rank, self.alpha = rank, alpha or 2 * rank
        self.scale = self.alpha / rank
        self.targets = _targets(model)  # By the weight's name.
        self.names = {name + side for name in self.targets for side in SIDES}
        whole = {name: Cut.of(model.shapes[name]) for name in self.targets}
        self.shapes = {name: cut.whole for name, cut in self._cuts(whole).items()}

    def attach(self, model: UnitModel) -> None:
        """As parameters of the same modules, without memory."""
        for name, shape in self.shapes.items():
            owner, _, attribute = name.rpartition(".")
            parameter = nn.Parameter(torch.empty(shape, device="meta"))
            model.module.get_submodule(owner).register_parameter(attribute, parameter)
        model.name_parameters()

    def dense_cuts(self, by_rank: Sequence[Mapping[str, Cut]], index: int) -> dict[str, Cut]:
        """From each tensor rank's cuts of the weights."""
        each = [self._cuts(cuts) for cuts in by_rank]
        return {name: among([cuts[name] for cuts in each], index) for name in each[0]}

    def expert_cuts(self, cuts: Mapping[str, Cut], sharers: int) -> dict[str, Cut]:
        """Where `sharers` ranks split each expert, all of them have the side that is not cut."""
        found = self._cuts(cuts)
        for name, cut in found.items():
            if sharers > 1 and cut.shape[1:] == cut.whole[1:]:
                shared = Shared(0, math.prod(cut.shape), tuple(range(sharers)))
                found[name] = cut._replace(shared=(shared,))
        return found

    def first_values(self, seed: int, name: str, box: Box) -> Tensor:
        """As in peft: B is zero, and A is uniform within the root of one over its inputs."""
        if name.endswith(SIDES[1]):
            return torch.zeros(box.sizes)
        shape, generator = self.shapes[name], torch.Generator()
        generator.manual_seed(derived_seed(seed, name))
        return box.of((2 * torch.rand(shape, generator=generator) - 1) / math.sqrt(shape[-1]))

    def _cuts(self, of_weights: Mapping[str, Cut]) -> dict[str, Cut]:
        found, thin = {}, (self.rank, (range(self.rank),))
        for name in self.targets.keys() & of_weights.keys():
            *experts, outputs, inputs = zip(*of_weights[name][:2], strict=True)
            if self.targets[name].transposed:
                outputs, inputs = inputs, outputs
            for side, dims in zip(SIDES, ([thin, inputs], [outputs, thin]), strict=True):
                sizes, runs = zip(*experts, *dims, strict=True)
                found[name + side] = Cut(sizes, runs)
        return dict(sorted(found.items()))


def _targets(model: UnitModel) -> dict[str, Target]:
    inside, found = set(model.blocks.modules()), {}
    skipped = _ROUTERS | ({"out_proj"} if model.config.model_type in _FUSED_OUTPUT else set())
    for name, module in model.module.named_modules():
        each: Any = module
        if module not in inside or skipped & set(name.split(".")):
            continue
        if (dim := output_dim(module)) is not None:
            found[f"{name}.weight"] = Target(module, transposed=dim == 1)
        elif holds_experts(module):
            matrices = (child for child, weight in module.named_parameters() if weight.ndim == 3)
            found |= {f"{name}.{child}": Target(module, each.is_transposed) for child in matrices}
    return found
