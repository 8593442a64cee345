"""Gives each rank its slices of the first weights: read from safetensors, or initialised."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from meshfit.errors import MeshfitError
from meshfit.files import read_json
from meshfit.runtime.disk_names import DiskTensor, published_tensors, spellings
from meshfit.runtime.model import UnitModel
from meshfit.runtime.store import Part, StateStore
from meshfit.units import MIB, ceil_div

_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
# A file is mapped anew for each block of this many values, since mapped pages count as memory.
_READ_VALUES = 4 * MIB


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if index.is_file():
        names = read_json(index).get("weight_map")
        if not isinstance(names, dict):
            raise MeshfitError(f"{index}, weight_map: this key is required. Copy the file again.")
        files = [folder / name for name in sorted(set(map(str, names.values())))]
        if missing := [file.name for file in files if not file.is_file()]:
            raise MeshfitError(
                f"{folder} lacks {missing[0]}, which its index names. Fetch it again."
            )
        return files
    raise MeshfitError(
        f"{folder} has no model.safetensors. Save the model as safetensors, which meshfit reads "
        "because loading them runs no code, or add --from-scratch."
    )


def fingerprint(files: Sequence[Path]) -> str:
    """Tells one set of weights from another by their sizes and 64 small samples of each file."""
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        digest.update(b"%d" % size)
        with path.open("rb") as file:
            for sample in range(64):
                file.seek(size * sample // 64)
                digest.update(file.read(16384))
    return digest.hexdigest()[:16]


def load_weights(store: StateStore, family: str, files: Sequence[Path]) -> None:
    reader = _Reader(files)
    for unit in store.units:
        sources = {
            place.name: reader.find(family, place.name, place.shape) for place in unit.places
        }
        for part in unit.parts(unit.master):
            reader.fill(part, sources[part.place.name])
        unit.master_changed()


def initialise_weights(store: StateStore, model: UnitModel, seed: int) -> None:
    """The family's own initialisation, of one whole unit at a time.

    It runs on the CPU, with a seed for each unit, so neither layout nor device changes it.
    """
    for index, (unit, parameters) in enumerate(zip(store.units, store.parameters, strict=True)):
        whole = torch.zeros(unit.size)
        scratch = {place.name: nn.Parameter(place.view(whole)) for place in unit.places}
        model.bind(scratch)
        torch.manual_seed(int.from_bytes(hashlib.sha256(b"%d %d" % (seed, index)).digest()[:4]))
        for module in model.units[index]:
            if not (module is model.output and model.tied_head):
                with torch.no_grad():
                    module.apply(model.module._init_weights)
        unit.master.copy_(whole[unit.held])
        model.bind(dict(zip(scratch, parameters, strict=True)))
        unit.master_changed()


class _Reader:
    def __init__(self, files: Sequence[Path]) -> None:
        self._folder = files[0].parent
        self._tensors: dict[str, tuple[Path, tuple[int, ...], str]] = {}
        for path in files:
            try:
                with safe_open(path, framework="pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a mapping)
                        stored = file.get_slice(name)
                        self._tensors[name] = (path, tuple(stored.get_shape()), stored.get_dtype())
            except SafetensorError as error:
                raise MeshfitError(f"{path} is damaged ({error}). Fetch it again.") from error

    def find(self, family: str, name: str, shape: Sequence[int]) -> list[DiskTensor]:
        """The tensors on disk that make up a parameter, checked against its shape."""
        published = published_tensors(family, name, shape)
        for form in (published, [DiskTensor(name, tuple(shape))]):
            for names in zip(*(spellings(tensor.name) for tensor in form), strict=True):
                if all(spelt in self._tensors for spelt in names):
                    return [self._checked(n, t.shape) for n, t in zip(names, form, strict=True)]
        missing = next((t.name for t in published if t.name not in self._tensors), name)
        raise MeshfitError(
            f"The weights in {self._folder} lack {missing}. Check that config.json belongs to them."
        )

    def _checked(self, name: str, shape: tuple[int, ...]) -> DiskTensor:
        path, found, dtype = self._tensors[name]
        if dtype not in _FLOAT_TYPES:
            raise MeshfitError(f"{path}, {name}: it is quantised ({dtype}). Use the full model.")
        if found != shape:
            raise MeshfitError(
                f"{path}, {name}: its shape is {list(found)}, but config.json makes it "
                f"{list(shape)}. Check that the two belong together."
            )
        return DiskTensor(name, shape)

    def fill(self, part: Part, sources: Sequence[DiskTensor]) -> None:
        size = math.prod(sources[0].shape)
        done = 0
        while done < len(part.values):
            index, start = divmod(part.offset + done, size)
            count = min(len(part.values) - done, size - start, _READ_VALUES)
            part.values[done : done + count] = self._read(sources[index], start, start + count)
            done += count

    def _read(self, tensor: DiskTensor, start: int, stop: int) -> Tensor:
        """Flattened values [start, stop), from the rows that hold them."""
        width = math.prod(tensor.shape[1:])
        with safe_open(self._tensors[tensor.name][0], framework="pt") as file:
            rows: Tensor = file.get_slice(tensor.name)[start // width : ceil_div(stop, width)]
        return rows.flatten()[start % width :][: stop - start]
