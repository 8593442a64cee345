"""Saves and loads the training state through `torch.distributed.checkpoint`.

Each tensor is stored under its parameter's name and whole shape, as the boxes that the ranks'
flat slices cover. So a checkpoint does not depend on the layout that wrote it.
"""

import json
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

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
from meshfit.runtime.cut import Box
from meshfit.runtime.store import StateStore
from meshfit.runtime.world import World
from meshfit.values import without_format

FORMAT = 1
_MANIFEST = "checkpoint.json"
_KEPT = 2
_WEIGHTS = "weights/"


class _Shards:
    """Some boxes of each stored tensor, as views."""

    def __init__(self) -> None:
        self.shapes: dict[str, torch.Size] = {}
        self.views: dict[str, dict[torch.Size, Tensor]] = defaultdict(dict)

    @classmethod
    def of(cls, store: StateStore, saving: bool) -> "_Shards":
        shards = cls()
        for state in store.states:
            kinds = {
                _WEIGHTS: state.master,
                "exp_avg/": state.exp_avg,
                "exp_avg_sq/": state.exp_avg_sq,
            }
            for kind, held in kinds.items():
                for place, box, values in state.pieces(
                    held, state.answered_for if saving else None
                ):
                    shards.add(kind + place.name, place.cut.whole, box.offsets, values)
        for name, constant in store.constants.items():  # torch writes one of the ranks' copies.
            shards.add(_WEIGHTS + name, constant.shape, (0,) * constant.ndim, constant)
        return shards

    def add(self, key: str, shape: Sequence[int], offsets: Sequence[int], values: Tensor) -> None:
        self.shapes[key] = torch.Size(shape)
        self.views[key][torch.Size(offsets)] = values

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
        self.plan = SavePlan(
            [
                WriteItem(
                    MetadataIndex(key, chunk.offsets),
                    WriteItemType.SHARD,
                    tensor_data=TensorWriteData(chunk, TensorProperties(view.dtype), shape),
                )
                for key, shape in self.shards.shapes.items()
                for chunk, view in zip(
                    self.shards.chunks(key), self.shards.views[key].values(), strict=True
                )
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
        planner = _SavePlanner(_Shards.of(store, saving=True))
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
        planner = _LoadPlanner(_Shards.of(store, saving=False))
        dcp.load({}, storage_reader=dcp.FileSystemReader(folder), planner=planner)
    except CheckpointException as error:
        raise RunError(
            f"Could not read {folder}: {_cause(error)}. Move that folder away to resume from the "
            "checkpoint before it."
        ) from error
    store.master_changed()


class StoredWeights:
    """A checkpoint's weights, for one process to read a few rows at a time."""

    def __init__(self, folder: Path) -> None:
        self._reader = dcp.FileSystemReader(folder)
        self._metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(self._metadata, is_coordinator=True)

    def read(self, name: str, shape: Sequence[int], box: Box, dtype: torch.dtype) -> Tensor:
        shards, values = _Shards(), torch.empty(box.sizes, dtype=dtype)
        shards.add(_WEIGHTS + name, shape, box.offsets, values)
        planner = _LoadPlanner(shards)
        planner.set_up_planner({}, self._metadata)
        self._reader.read_data(planner.create_local_plan(), planner).wait()
        return values


def _cause(error: CheckpointException) -> str:
    failure, _ = next(iter(error.failures.values()))
    return str(failure).partition("\n")[0].rstrip(".") or type(failure).__name__
