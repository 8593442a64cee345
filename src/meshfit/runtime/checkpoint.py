"""Saves and loads the training state through `torch.distributed.checkpoint`.

Each tensor is stored under its parameter's name and whole shape, as the boxes that the ranks'
flat slices cover. So a checkpoint does not depend on the layout that wrote it.
"""

import json
import math
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from meshfit.errors import RunError
from meshfit.files import partial_folder, publish_folder, read_json, start_folder
from meshfit.runtime.store import StateStore
from meshfit.runtime.world import World
from meshfit.values import without_format

FORMAT = 1
_MANIFEST = "checkpoint.json"
_KEPT = 2


class Box(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """Covers flattened positions [start, stop) of a tensor with boxes, in order."""
    if not shape:
        yield Box((), ())
        return
    width = math.prod(shape[1:])
    while start < stop:
        row, within = divmod(start, width)
        if within == 0 and (rows := (stop - start) // width):
            yield Box((row, *[0] * len(shape[1:])), (rows, *shape[1:]))
            start += rows * width
        else:
            count = min(stop - start, width - within)
            for inner in boxes(shape[1:], within, within + count):
                yield Box((row, *inner.offsets), (1, *inner.sizes))
            start += count


class _Shards:
    """This rank's boxes of each stored tensor, as views of the store."""

    def __init__(self, store: StateStore, saving: bool) -> None:
        self.shapes: dict[str, torch.Size] = {}
        self.views: dict[str, dict[torch.Size, Tensor]] = {}
        for unit in store.units:
            kinds = {"weights": unit.master, "exp_avg": unit.exp_avg, "exp_avg_sq": unit.exp_avg_sq}
            for kind, held in kinds.items():
                # Replicas that hold the same values each write a slice of them.
                for place, offset, values in unit.parts(held, unit.own if saving else None):
                    key = f"{kind}/{place.name}"
                    found = list(boxes(place.shape, offset, offset + len(values)))
                    runs = values.split([math.prod(box.sizes) for box in found])
                    self.shapes[key] = place.shape
                    self.views[key] = {
                        torch.Size(box.offsets): run.view(box.sizes)
                        for box, run in zip(found, runs, strict=True)
                    }

    def chunks(self, key: str) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(at, view.shape) for at, view in self.views[key].items()]

    def at(self, index: MetadataIndex) -> Tensor:
        assert index.offset is not None
        return self.views[index.fqn][index.offset]


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, shards: _Shards) -> None:
        super().__init__(flatten_state_dict=False)
        self.shards = shards

    def create_local_plan(self) -> SavePlan:
        properties = TensorProperties(dtype=torch.float32)
        self.plan = SavePlan(
            [
                WriteItem(
                    MetadataIndex(key, chunk.offsets),
                    WriteItemType.SHARD,
                    tensor_data=TensorWriteData(chunk, properties, shape),
                )
                for key, shape in self.shards.shapes.items()
                for chunk in self.shards.chunks(key)
            ]
        )
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        # The writer copies a view, and keeps each copy until the file is closed, which would
        # double the state. Through DLPack the same memory gets a storage of its own size.
        return torch.from_dlpack(self.shards.at(index))


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, shards: _Shards) -> None:
        super().__init__(flatten_state_dict=False)
        self.shards = shards

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        items = []
        for key, shape in self.shards.shapes.items():
            stored = self.metadata.state_dict_metadata.get(key)
            if not isinstance(stored, TensorStorageMetadata) or stored.size != shape:
                raise ValueError(f"it has no {key} of shape {list(shape)}")
            items += create_read_items_for_chunk_list(key, stored, self.shards.chunks(key))
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.shards.at(index)


def checkpoint_path(root: Path, step: int) -> Path:
    return root / f"step-{step:08}"


def saved_steps(root: Path) -> list[int]:
    """The steps with a complete checkpoint, oldest first."""
    folders = (manifest.parent.name for manifest in root.glob(f"step-*/{_MANIFEST}"))
    numbers = (name.removeprefix("step-") for name in folders)
    return sorted(int(number) for number in numbers if number.isdecimal())


def save_checkpoint(world: World, store: StateStore, root: Path, step: int) -> None:
    """It gets its name only once every rank's part is on disk. Older ones go after that."""
    folder = checkpoint_path(root, step)

    def start() -> None:
        for abandoned in root.glob(partial_folder(root / "step-*").name):
            shutil.rmtree(abandoned, ignore_errors=True)
        start_folder(folder)

    def finish() -> None:
        manifest = json.dumps({"format": FORMAT, "step": step})
        (partial_folder(folder) / _MANIFEST).write_text(manifest + "\n")
        publish_folder(folder)
        for old in saved_steps(root)[:-_KEPT]:
            (checkpoint_path(root, old) / _MANIFEST).unlink()
            shutil.rmtree(checkpoint_path(root, old), ignore_errors=True)

    world.on_first(start)
    try:
        planner = _SavePlanner(_Shards(store, saving=True))
        dcp.save({}, storage_writer=dcp.FileSystemWriter(partial_folder(folder)), planner=planner)
    except CheckpointException as error:
        raise RunError(
            f"Could not write {folder}: {_cause(error)}. Earlier checkpoints are whole, and the "
            "same command resumes from the last."
        ) from error
    world.on_first(finish)


def load_checkpoint(store: StateStore, root: Path, step: int) -> None:
    folder = checkpoint_path(root, step)
    without_format(read_json(folder / _MANIFEST), FORMAT, str(folder / _MANIFEST))
    try:
        planner = _LoadPlanner(_Shards(store, saving=False))
        dcp.load({}, storage_reader=dcp.FileSystemReader(folder), planner=planner)
    except CheckpointException as error:
        raise RunError(
            f"Could not read {folder}: {_cause(error)}. Move that folder away to resume from the "
            "checkpoint before it."
        ) from error
    for unit in store.units:
        unit.master_changed()


def _cause(error: CheckpointException) -> str:
    failure, _ = next(iter(error.failures.values()))
    return str(failure).partition("\n")[0].rstrip(".") or type(failure).__name__
