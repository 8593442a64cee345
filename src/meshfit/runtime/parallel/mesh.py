"""One rank's place in a plan: its stage, and its group on each axis."""

from collections.abc import Hashable, Iterator, Sequence

import torch
import torch.distributed as dist

from meshfit.runtime.parallel.data import Replicas
from meshfit.runtime.parallel.group import Group
from meshfit.runtime.world import TIMEOUT, World
from meshfit.training.plan import Plan
from meshfit.training.transfers import Channel

Ranks = tuple[int, ...]


class Mesh:
    """Every rank must build it at once."""

    def __init__(self, plan: Plan, world: World, native: bool | None = None) -> None:
        """`native` overrides the device's choice of collectives."""
        self.device, self.world = world.device, Group.of_world(world.device)
        self.index, self.stage = next(
            (index, stage) for index, stage in enumerate(plan.stages) if world.rank in stage.ranks
        )
        self.replica = self._replica_of(world.rank)
        self._groups = _join(plan, world, self.world.native if native is None else native)
        self.tensor, self.context = self.group("tensor"), self.group("context")
        self.expert, self.expert_tensor = self.group("expert"), self.group("expert tensor")
        self.dense_replicas = self._replicas("dense", self.tensor)
        self.expert_replicas = self._replicas("expert", Group())

    def group(self, purpose: Hashable) -> Group:
        return self._groups.get(purpose, Group())

    def close(self) -> None:
        """Frees the communicators, for a process that goes on to another plan."""
        for group in self._groups.values():
            dist.destroy_process_group(group.handle)

    def _replica_of(self, rank: int) -> int:
        return self.stage.ranks.index(rank) // (self.stage.cp * self.stage.tp)

    def _replicas(self, kind: str, sharers: Group) -> Replicas:
        shards, fractions = self.group(f"{kind} shards"), self.stage.state_fractions
        shares = [fractions[self._replica_of(rank)] for rank in shards.ranks if shards.size > 1]
        shares = shares if any(shares) else [1.0] * shards.size
        parts = tuple(share / sum(shares) for share in shares)
        return Replicas(shards, parts, self.group(f"{kind} copies"), sharers)


def groups_of(plan: Plan) -> Iterator[tuple[Hashable, Ranks]]:
    """Every group of the plan, with its purpose.

    Each purpose has a communicator of its own, even among the same ranks, because one
    communicator runs its transfers strictly in turn.
    """
    for stage in plan.stages:
        layout, spread = plan.layout(stage), stage.ep * stage.expert_tp
        axes = {  # The distance between members, and their number.
            "tensor": (1, stage.tp),
            "context": (stage.tp, stage.cp),
            "dense shards": (stage.tp, layout.shards),
            "dense copies": (stage.tp * layout.shards, layout.copies // layout.shards),
        }
        if plan.model.fewest_experts:
            shards = layout.expert_shards
            axes |= {
                "expert tensor": (1, stage.expert_tp),
                "expert": (stage.expert_tp, stage.ep),
                "expert peers": (1, spread),
                "expert shards": (spread, shards),
                "expert copies": (spread * shards, layout.expert_copies // shards),
            }
        for purpose, (stride, size) in axes.items():
            yield from ((purpose, ranks) for ranks in _cut(stage.ranks, stride, size))
    count = len(plan.stages)
    for earlier in range(count - (len(plan.stages[0].chunks) == 1)):
        later = (earlier + 1) % count
        for pair in zip(plan.stages[earlier].ranks, plan.stages[later].ranks, strict=True):
            yield Channel(earlier, later, backward=False), pair
            yield Channel(later, earlier, backward=True), pair[::-1]
    if plan.model.tied_head and count > 1:
        for pair in zip(plan.stages[0].ranks, plan.stages[-1].ranks, strict=True):
            yield "tied", pair


def _cut(ranks: Sequence[int], stride: int, size: int) -> Iterator[Ranks]:
    for block in range(0, len(ranks), stride * size):
        for first in range(block, block + stride):
            yield tuple(ranks[first : block + stride * size : stride])


def _join(plan: Plan, world: World, native: bool) -> dict[Hashable, Group]:
    own = {}
    for purpose, ranks in groups_of(plan):
        if len(ranks) == 1:
            continue
        handle = dist.new_group(sorted(ranks), TIMEOUT)  # Also on the ranks that are not in it.
        if world.rank in ranks:
            rising = list(ranks) == sorted(ranks)
            own[purpose] = Group(ranks, ranks.index(world.rank), handle, native and rising)
    # NCCL makes a communicator at its first use, for which all the members must be there.
    # It connects a sender and a receiver in the same way.
    for purpose, group in own.items():
        one = torch.zeros(1, device=world.device)
        group.all_reduce(one)()
        if isinstance(purpose, Channel):
            (group.exchange({}, {0: one}) if group.index else group.exchange({1: one}, {}))()
    return own
