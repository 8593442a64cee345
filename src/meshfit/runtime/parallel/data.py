"""The collectives of data parallelism, in place on flat buffers whose slices may be unequal."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

# Starting a transfer gives the function that waits for it.
Wait = Callable[[], None]

# torch 2.13 renamed these two, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def nothing_to_wait_for() -> None:
    pass


@dataclass(frozen=True)
class Replicas:
    """The ranks that hold the same layers. Replica `i` owns `whole[edges[i] : edges[i + 1]]`."""

    index: int
    count: int
    # NCCL's own collectives follow the topology, but need equal slices. gloo's copy the buffer
    # first, and take twice as long as sending each slice straight to where it belongs.
    native: bool

    @classmethod
    def of_world(cls, device: torch.device) -> "Replicas":
        return cls(dist.get_rank(), dist.get_world_size(), native=device.type != "cpu")

    def all_reduce(self, whole: Tensor) -> Wait:
        if self.count == 1:
            return nothing_to_wait_for
        return _waiting_for([dist.all_reduce(whole, async_op=True)])

    def gather(self, whole: Tensor, edges: Sequence[int]) -> Wait:
        """Fills the other replicas' slices with theirs."""
        slices = _slices(whole, edges)
        if self._can_be_native(slices):
            return _waiting_for([_all_gather(whole, slices[self.index], async_op=True)])
        theirs = {peer: slices[peer] for peer in self._peers()}
        return self._exchange(dict.fromkeys(theirs, slices[self.index]), theirs)

    def reduce_scatter(self, whole: Tensor, edges: Sequence[int]) -> Wait:
        """Leaves the sum over all replicas in this replica's slice."""
        slices = _slices(whole, edges)
        own = slices[self.index]
        if self._can_be_native(slices):
            return _waiting_for([_reduce_scatter(own, whole, async_op=True)])
        received = {peer: torch.empty_like(own) for peer in self._peers()}
        wait_for_transfers = self._exchange({peer: slices[peer] for peer in received}, received)

        def wait() -> None:
            wait_for_transfers()
            for part in received.values():
                own.add_(part)

        return wait

    def _peers(self) -> list[int]:
        return [(self.index + step) % self.count for step in range(1, self.count)]

    def _can_be_native(self, slices: Sequence[Tensor]) -> bool:
        return self.native and len({len(part) for part in slices}) == 1

    @staticmethod
    def _exchange(sends: dict[int, Tensor], receives: dict[int, Tensor]) -> Wait:
        ops = [dist.P2POp(dist.irecv, part, peer) for peer, part in receives.items() if len(part)]
        ops += [dist.P2POp(dist.isend, part, peer) for peer, part in sends.items() if len(part)]
        return _waiting_for(dist.batch_isend_irecv(ops) if ops else [])


def _slices(whole: Tensor, edges: Sequence[int]) -> list[Tensor]:
    return [whole[start:stop] for start, stop in itertools.pairwise(edges)]


def _waiting_for(works: Sequence[dist.Work | None]) -> Wait:
    def wait() -> None:
        for work in filter(None, works):
            work.wait()

    return wait
