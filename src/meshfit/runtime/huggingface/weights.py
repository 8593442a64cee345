"""Gives each rank its slices of the first weights: read from safetensors, or initialised."""

import math
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from meshfit.errors import MeshfitError
from meshfit.runtime.huggingface.disk_names import DiskTensor, published_tensors, spellings
from meshfit.runtime.models.build import build_model
from meshfit.runtime.states.cut import Box
from meshfit.runtime.states.flat import FlatState
from meshfit.runtime.states.store import StateStore
from meshfit.training.recipe import derived_seed
from meshfit.units import MIB

_PLAIN_TYPES = ("F64", "F32", "F16", "BF16", "I64")  # The last is for tables of indices.
# A file is mapped anew for each block of this many values, since mapped pages count as memory.
_READ_VALUES = 4 * MIB


def load_weights(
    store: StateStore, family: str, files: Sequence[Path], states: Sequence[FlatState] | None = None
) -> None:
    """Into those states, or into all."""
    reader, states = WeightReader(family, files), store.states if states is None else states
    shapes = {place.name: place.cut.whole for state in states for place in state.places}
    for state in states:
        state.load(lambda name, box: reader.read(name, shapes[name], box), store.memory)
    for name, constant in store.constants.items():
        constant.copy_(reader.read(name, constant.shape, Box.whole(constant.shape), constant.dtype))
    store.master_changed()


def initialise_weights(store: StateStore, config: Any, seed: int) -> None:
    """The family's own initialisation, of one whole unit at a time.

    It runs on the CPU, with a seed for each unit, so neither layout nor device changes it.
    """
    model = build_model(config, torch.device("cpu"), store.architecture)
    for unit, names in enumerate(model.names):
        states = [state for state in store.states if state.places[0].name in names]
        if not states:
            continue
        whole = {name: nn.Parameter(torch.zeros(model.shapes[name])) for name in names}
        model.bind(whole)
        torch.manual_seed(derived_seed(seed, unit))
        with torch.no_grad():
            for module in model.units[unit]:
                if not (module is model.output and model.tied_head):
                    module.apply(model.module._init_weights)
            for state in states:
                state.load(partial(box_of, whole), store.memory)
        model.bind({name: nn.Parameter(p.to("meta")) for name, p in whole.items()})
    store.master_changed()


def box_of(tensors: Mapping[str, Tensor], name: str, box: Box) -> Tensor:
    return box.of(tensors[name])


class WeightReader:
    def __init__(self, family: str, files: Sequence[Path]) -> None:
        self._family, self._folder = family, files[0].parent
        self._find = cache(self._search)
        self._tensors: dict[str, tuple[Path, tuple[int, ...], str]] = {}
        for path in files:
            try:
                with safe_open(path, framework="pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a mapping)
                        stored = file.get_slice(name)
                        self._tensors[name] = (path, tuple(stored.get_shape()), stored.get_dtype())
            except SafetensorError as error:
                raise MeshfitError(f"{path} is damaged ({error}). Fetch it again.") from error

    def _search(self, name: str, shape: Sequence[int]) -> list[DiskTensor]:
        """The tensors on disk that make up a parameter, checked against its shape."""
        published = published_tensors(self._family, name, shape)
        for form in filter(None, (published, [DiskTensor.whole(name, shape)])):
            for names in zip(*(spellings(tensor.name) for tensor in form), strict=True):
                if all(spelt in self._tensors for spelt in names):
                    return [
                        self._checked(t._replace(name=n)) for n, t in zip(names, form, strict=True)
                    ]
        if published is None:
            raise MeshfitError(
                f"The weights in {self._folder} hold {name} in an order that meshfit does not "
                "read. Load them with transformers, and save them with save_original_format=False."
            )
        missing = next((t.name for t in published if t.name not in self._tensors), name)
        raise MeshfitError(
            f"The weights in {self._folder} lack {missing}. Check that config.json belongs to them."
        )

    def _checked(self, tensor: DiskTensor) -> DiskTensor:
        name, shape, _ = tensor
        path, found, dtype = self._tensors[name]
        if dtype not in _PLAIN_TYPES:
            raise MeshfitError(f"{path}, {name}: it is quantised ({dtype}). Use the full model.")
        if found != shape:
            raise MeshfitError(
                f"{path}, {name}: its shape is {list(found)}, but config.json makes it "
                f"{list(shape)}. Check that the two belong together."
            )
        return tensor

    def read(
        self, name: str, shape: Sequence[int], box: Box, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """That box of a parameter. Only the rows that hold it are read."""
        values = torch.empty(box.sizes, dtype=dtype)
        for source in self._find(name, tuple(shape)):
            wanted = box.overlap(source.box)
            rows = _READ_VALUES // math.prod(source.box.sizes[1:])
            for part in wanted.slabs(rows) if wanted else ():
                index = part.within(source.box)[len(box.sizes) - len(source.shape) :]
                with safe_open(self._tensors[source.name][0], framework="pt") as file:
                    values[part.within(box)] = file.get_slice(source.name)[index]
        return values
