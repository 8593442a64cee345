"""How a parameter is named and cut in Hugging Face's safetensors files.

In memory a layer's experts are one 3-D tensor; on disk each matrix stands alone. Flattened and
laid end to end, the tensors on disk are the flattened parameter.
"""

from collections.abc import Sequence
from typing import NamedTuple

from meshfit.runtime.cut import Box


class DiskTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    box: Box  # Its place in the parameter, which may have a leading dimension more.


class _ExpertNames(NamedTuple):
    module: str
    matrices: dict[str, tuple[str, ...]]


_PROJECTIONS = _ExpertNames(
    "mlp", {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
)
_EXPERTS = {
    "mixtral": _ExpertNames(
        "block_sparse_moe", {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}
    ),
    "qwen3_moe": _PROJECTIONS,
    "deepseek_v3": _PROJECTIONS,
}
_RENAMED = {
    "granitemoe": {
        "experts.gate_up_proj": "input_linear.weight",
        "experts.down_proj": "output_linear.weight",
        "router.weight": "router.layer.weight",
    }
}


def published_tensors(family: str, name: str, shape: Sequence[int]) -> list[DiskTensor]:
    """The form that the family's published checkpoints use, and so other engines expect."""
    for in_memory, on_disk in _RENAMED.get(family, {}).items():
        name = name.replace(in_memory, on_disk)
    names = _EXPERTS.get(family)
    if names:
        name = name.replace(".mlp.", f".{names.module}.")
    if not names or len(shape) != 3:
        return [DiskTensor(name, tuple(shape), Box.whole(shape))]
    module, _, fused = name.rpartition(".")
    matrices = names.matrices[fused]
    each = (shape[1] // len(matrices), shape[2])
    return [
        DiskTensor(
            f"{module}.{expert}.{matrix}.weight", each, Box((expert, i * each[0], 0), (1, *each))
        )
        for expert in range(shape[0])
        for i, matrix in enumerate(matrices)
    ]


def spellings(name: str) -> list[str]:
    """The name as it is; saved from the base model; and inside a multimodal wrapper."""
    inner = name.removeprefix("model.").removeprefix("transformer.")
    return [name, inner, f"language_model.{name}", f"model.language_model.{inner}"]
