"""Finds the matrices that can have adapters, and those that `--lora-targets` names."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from meshfit.errors import MeshfitError
from meshfit.runtime.models.matmuls import output_dim
from meshfit.runtime.models.unit_model import UnitModel
from meshfit.runtime.parallel.expert import holds_experts
from meshfit.training.job import Method

_ROUTERS = {"gate", "router", "shared_expert_gate"}
# peft refuses these families' `out_proj`, whose fused kernels would ignore its adapter.
_FUSED_OUTPUT = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
# peft also finds the experts' matrices by the names that their parts have in the model's files.
_EXPERT_PARTS = {"gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")), "down_proj": (("w2",),)}


class LoraTarget(NamedTuple):
    """A matrix of a linear layer, or the same matrix of all a layer's experts."""

    layer: int
    transposed: bool  # Its inputs come before its outputs.


def adaptable_matrices(model: UnitModel) -> dict[str, LoraTarget]:
    """Returns every matrix of the blocks but the routers', by the weight's name."""
    layers = {module: n for n, block in enumerate(model.blocks) for module in block.modules()}
    skipped = _ROUTERS | ({"out_proj"} if model.config.model_type in _FUSED_OUTPUT else set())
    found = {}
    for name, module in model.module.named_modules():
        each: Any = module
        if module not in layers or skipped & set(name.split(".")):
            continue
        if (dim := output_dim(module)) is not None:
            found[f"{name}.weight"] = LoraTarget(layers[module], transposed=dim == 1)
        elif holds_experts(module):
            target = LoraTarget(layers[module], each.is_transposed)
            found |= {f"{name}.{n}": target for n, w in module.named_parameters() if w.ndim == 3}
    return found


def select_targets(matrices: Mapping[str, LoraTarget], method: Method) -> dict[str, LoraTarget]:
    """Returns the matrices that get adapters, and refuses a name that matches none of them."""
    trained = {name: each for name, each in matrices.items() if each.layer >= method.freeze_layers}
    if not method.lora_targets:
        return trained
    used = {name: _names_that_match(name, method.lora_targets) for name in trained}
    if unused := set(method.lora_targets).difference(*used.values()):
        known = sorted({name.removesuffix(".weight").rpartition(".")[2] for name in trained})
        raise MeshfitError(
            f"--lora-targets {min(unused)} names no matrix that can have an adapter. Choose among "
            f"{', '.join(known)}."
        )
    return {name: each for name, each in trained.items() if used[name]}


def short_names(targets: Collection[str], matrices: Iterable[str]) -> list[str]:
    """Returns ends of weights' names that select just `targets` among all the `matrices`.

    They start after the layer's number, unless only some layers' matrices of a kind are meant.
    """
    others = [name for name in matrices if name not in targets]
    ends = {name: re.split(r"\.\d+\.", name)[-1] for name in targets}
    unique = {end for end in set(ends.values()) if not any(_is_end(end, name) for name in others)}
    return sorted({end if end in unique else name for name, end in ends.items()})


def _names_that_match(weight: str, names: Collection[str]) -> set[str]:
    found = {name for name in names if _is_end(name, weight.removesuffix(".weight"))}
    owner, _, matrix = weight.rpartition(".")
    for parts in _EXPERT_PARTS.get(matrix, ()):
        by_part = [{name for name in names if _is_end(name, f"{owner}.{part}")} for part in parts]
        if any(by_part) and not all(by_part) and not found:
            raise MeshfitError(
                f"The experts' {' and '.join(parts)} are one matrix, {matrix}. Name both in "
                "--lora-targets, or neither."
            )
        found = found.union(*by_part)
    return found


def _is_end(end: str, name: str) -> bool:
    return f".{name}".endswith(f".{end}")
