"""Writes the result as a Hugging Face model. Only one unit is ever whole, on any rank."""

import contextlib
import copy
import json
import math
from collections.abc import Sequence
from pathlib import Path

import torch

from meshfit.files import open_text, partial_folder, publish_folder, start_folder
from meshfit.runtime.data.tokenizer import copy_tokenizer
from meshfit.runtime.disk_names import DiskTensor, published_tensors
from meshfit.runtime.model import UnitModel
from meshfit.runtime.store import DTYPES, StateStore, UnitState
from meshfit.runtime.world import World
from meshfit.units import GB
from meshfit.values import Precision

SHARD_BYTES = int(5 * GB)
_TYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


def export_model(
    world: World,
    store: StateStore,
    model: UnitModel,
    folder: Path,
    precision: Precision,
    source: Path,
    tokenizer: Path | None,
) -> None:
    """`source` is the folder that the model came from. Every rank must call this."""
    dtype, family = DTYPES[precision], model.config.model_type
    partial = partial_folder(folder)
    world.on_first(lambda: start_folder(folder))
    shards = _shards(store.units, dtype)
    weight_map: dict[str, str] = {}
    for number, units in enumerate(shards, start=1):
        suffix = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        places = [place for unit in units for place in unit.places]
        tensors = [t for p in places for t in published_tensors(family, p.name, p.shape)]
        path = partial / f"model{suffix}.safetensors"
        _write_shard(path if world.rank == 0 else None, units, tensors, dtype)
        weight_map |= dict.fromkeys((tensor.name for tensor in tensors), path.name)

    def finish() -> None:
        if len(shards) > 1:
            values = sum(p.stop - p.start for unit in store.units for p in unit.places)
            index = {"metadata": {"total_size": values * dtype.itemsize}, "weight_map": weight_map}
            (partial / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        _write_settings(model, partial, dtype, source, tokenizer)
        publish_folder(folder)

    world.on_first(finish)


def _shards(units: Sequence[UnitState], dtype: torch.dtype) -> list[list[UnitState]]:
    shards: list[list[UnitState]] = []
    room = 0
    for unit in units:
        size = unit.size * dtype.itemsize
        if size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(unit)
        room -= size
    return shards


def _write_shard(
    path: Path | None, units: Sequence[UnitState], tensors: Sequence[DiskTensor], dtype: torch.dtype
) -> None:
    """Streams the file, since the safetensors library needs all of it in memory at once."""
    with path.open("wb") if path else contextlib.nullcontext() as file:
        if file:
            file.write(_header(tensors, dtype))
        for unit in units:
            whole = unit.whole_master(dtype)
            if file:
                whole = whole.cpu()
                for place in unit.places:
                    file.write(whole[place.start : place.stop].view(torch.uint8).numpy().data)


def _header(tensors: Sequence[DiskTensor], dtype: torch.dtype) -> bytes:
    """Eight bytes of length, then a JSON table of types, shapes and byte ranges."""
    table: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, shape in tensors:
        stop = start + math.prod(shape) * dtype.itemsize
        table[name] = {"dtype": _TYPE_NAMES[dtype], "shape": shape, "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write_settings(
    model: UnitModel, folder: Path, dtype: torch.dtype, source: Path, tokenizer: Path | None
) -> None:
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = dtype, [type(model.module).__name__]
    # Both would describe files that this folder does not have.
    for key in ("auto_map", "quantization_config"):
        vars(config).pop(key, None)
    config.save_pretrained(folder)
    if (generation := source / "generation_config.json").is_file():
        with open_text(generation) as file:
            (folder / generation.name).write_text(file.read(), encoding="utf-8")
    if tokenizer:
        copy_tokenizer(tokenizer, folder)
