"""This rank's place among all the ranks of a job."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from meshfit.errors import MeshfitError, RunError
from meshfit.runtime import failure, network, process
from meshfit.units import plural

# Long enough for one rank to download a model or write a checkpoint while the others wait.
TIMEOUT = timedelta(minutes=60)
# The agents start their ranks together, so this need cover only the slowest imports.
_ARRIVAL = timedelta(minutes=10)

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int
    node: int
    device: torch.device

    def collect(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def together(self, action: Callable[[], T]) -> T:
        """Runs `action` on every rank. A user's error on any of them is raised on all."""
        try:
            result = action()
        except MeshfitError as error:
            failure.mark_origin(error, self.rank)
            self.collect(error)
            raise
        if theirs := next(filter(None, self.collect(None)), None):
            raise theirs
        return result

    def on_first(self, action: Callable[[], T]) -> T:
        """Runs `action` on rank 0 while the others wait, and gives all of them its result."""
        box: list[Any] = [self.together(lambda: action() if self.rank == 0 else None)]
        dist.broadcast_object_list(box, src=0)
        result: T = box[0]
        return result


def started_by_torchrun() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


@contextlib.contextmanager
def join() -> Iterator[World]:
    """Joins the ranks that torchrun started. When one of them fails, every process exits."""
    store, rank, size = next(dist.rendezvous("env://", timeout=_ARRIVAL))
    _await_all(store, size)
    address = network.own_address(store, rank, size)
    network.choose_interface(address)
    with (
        process_group() as world,
        failure.stop_together(rank, world.node, address, world.collect),
    ):
        _check_accelerators()  # Only now can one node's mistake stop the others.
        yield world


@contextlib.contextmanager
def process_group() -> Iterator[World]:
    """The ranks as the agent's variables describe them. Stopping them is the caller's task."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    # A rank too many shares a device until it has been refused.
    device = process.claim_device(local_rank % max(len(process.accelerators()), 1))
    # Objects and checkpoint metadata travel over gloo, whatever the device.
    own = dist.get_default_backend_for_device(device)
    backend = own if device.type == "cpu" else f"cpu:gloo,{device.type}:{own}"
    dist.init_process_group(backend, timeout=TIMEOUT)
    yield World(rank, size, local_rank, int(os.environ.get("GROUP_RANK", rank)), device)
    # Not after an error, when the other ranks may never come.
    dist.destroy_process_group()


def _await_all(store: dist.Store, size: int) -> None:
    if store.add("meshfit/arrivals", 1) >= size:
        store.set("meshfit/all", "here")
    try:
        store.wait(["meshfit/all"])
    except dist.DistError as error:
        raise RunError(
            f"Not all of the {size} ranks started. The other nodes' output says why."
        ) from error


def _check_accelerators() -> None:
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", int(os.environ.get("LOCAL_RANK", "0")) + 1))
    if 0 < (found := len(process.accelerators())) < local_size:
        raise MeshfitError(
            f"{local_size} ranks were started on a machine with {plural(found, 'accelerator')}. "
            f"Use --nproc-per-node {found}."
        )
