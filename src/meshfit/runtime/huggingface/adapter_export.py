"""Writes a checkpoint's adapters as peft saves them, or merges them into their base."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from meshfit.files import exists
from meshfit.runtime.checkpoints.loading import StoredWeights
from meshfit.runtime.huggingface.weights import WeightReader
from meshfit.runtime.models.adapters import Adapters
from meshfit.runtime.models.matmuls import SIDES
from meshfit.runtime.states.cut import Box

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def adapter_config(adapters: Adapters, base: str) -> bytes:
    """Targets are named from their layer's number on, so that each names one kind of module."""
    ends = sorted({re.split(r"\.\d+\.", name)[-1] for name in adapters.targets})
    dense = [target for name, target in adapters.targets.items() if name.endswith(".weight")]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": _findable(base),
        "r": adapters.rank,
        "lora_alpha": adapters.alpha,
        "target_modules": [end.removesuffix(".weight") for end in ends if end.endswith(".weight")],
        "target_parameters": [end for end in ends if not end.endswith(".weight")] or None,
        "fan_in_fan_out": any(target.transposed for target in dense),
        "inference_mode": True,
    }
    return json.dumps(config, indent=2).encode() + b"\n"


def _findable(model: str) -> str:
    """A hub id, or a folder from anywhere."""
    if not exists(path := Path(model).expanduser()):
        return model
    return str((path if path.is_dir() else path.parent).resolve())


def peft_tensors(adapters: Adapters, stored: StoredWeights) -> Iterator[tuple[str, Tensor]]:
    """peft wraps a module of experts once for each matrix, and flattens the experts' adapters."""
    for name in adapters.targets:
        owner = name.rpartition(".")[0]
        siblings = [other for other in adapters.targets if other.rpartition(".")[0] == owner]
        wrappers = ".base_layer" * (len(siblings) - 1 - siblings.index(name))
        down, up = (_whole(adapters, stored, name + side) for side in SIDES)
        if down.ndim == 3:
            down, up = down.flatten(0, 1), up.permute(1, 2, 0).flatten(1)
        for side, values in (("A", down), ("B", up)):
            yield f"base_model.model.{owner}{wrappers}.lora_{side}.weight", values.contiguous()


class MergedWeights:
    """The first weights as they were published, plus what the adapters have learnt."""

    def __init__(self, adapters: Adapters, stored: StoredWeights, base: WeightReader) -> None:
        self._adapters, self._stored, self._base = adapters, stored, base

    def read(self, name: str, shape: Sequence[int], box: Box, dtype: torch.dtype) -> Tensor:
        """`box` is whole but for its first dimension."""
        if (target := self._adapters.targets.get(name)) is None:
            return self._base.read(name, shape, box, dtype)
        down, up = (_whole(self._adapters, self._stored, name + side) for side in SIDES)
        left, right = (down.mT, up.mT) if target.transposed else (up, down)
        rows = slice(box.offsets[0], box.offsets[0] + box.sizes[0])
        change = left[rows] @ (right[rows] if len(shape) == 3 else right)
        return self._base.read(name, shape, box).add_(change, alpha=self._adapters.scale).to(dtype)


def _whole(adapters: Adapters, stored: StoredWeights, name: str) -> Tensor:
    shape = adapters.shapes[name]
    return stored.read(name, shape, Box.whole(shape), torch.float32)
