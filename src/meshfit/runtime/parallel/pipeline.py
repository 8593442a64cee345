"""Pipeline parallelism: hidden states go on to the next stage, and their gradients come back.

Between stages that line up, each rank sends its own tokens to the rank in the same place.
Otherwise it sends each rank the tokens that both have. Every rank knows every micro-batch's
lengths, so no shape is sent.
"""

from collections import defaultdict, deque
from collections.abc import Callable

import torch
from torch import Tensor

from meshfit.runtime.data.batch import Batch
from meshfit.runtime.parallel.group import Wait
from meshfit.runtime.parallel.mesh import Mesh
from meshfit.runtime.parallel.tensor import TensorAxis
from meshfit.training.plan import Plan
from meshfit.training.schedule import Op
from meshfit.training.transfers import SENDS_IN_FLIGHT, Channel, channel_of


class Neighbours:
    """In a channel's group, the senders come before the receivers."""

    def __init__(self, plan: Plan, mesh: Mesh, tensor: TensorAxis, dtype: torch.dtype) -> None:
        self._plan, self._mesh, self._tensor, self._dtype = plan, mesh, tensor, dtype
        self._sending: dict[Channel, deque[Wait]] = defaultdict(deque)
        self._expected: dict[Channel, deque[Callable[[], Tensor]]] = defaultdict(deque)

    def send(self, op: Op, stream: Tensor, batch: Batch) -> None:
        channel, tensor = self._channel(op), self._tensor
        own = (tensor.from_own.back if op.backward else tensor.to_own.there)(stream.detach())
        sending = self._sending[channel]
        if len(sending) == SENDS_IN_FLIGHT:
            sending.popleft()()
        sent = own.to(self._dtype).contiguous()
        parcels = {1: sent}
        if (overlaps := batch.overlaps.get(channel.receiver)) is not None:
            first = len(self._mesh.stage.ranks)
            parcels = {first + place: sent[0, rows] for place, rows in overlaps.items()}
        sending.append(self._mesh.group(channel).exchange(parcels, {}))

    def expect(self, op: Op, batch: Batch) -> None:
        channel = self._channel(op)
        tokens, hidden = batch.ids.shape[1] // self._tensor.group.size, self._plan.model.hidden
        overlaps = batch.overlaps.get(channel.sender)
        sizes = {0: tokens} if overlaps is None else {p: len(rows) for p, rows in overlaps.items()}
        parcels = {
            p: batch.ids.new_empty(1, n, hidden, dtype=self._dtype) for p, n in sizes.items()
        }
        wait = self._mesh.group(channel).exchange({}, parcels)

        def arrived() -> Tensor:
            wait()
            if overlaps is None:
                return parcels[0]
            own = batch.ids.new_zeros(1, tokens, hidden, dtype=self._dtype)  # Padding stays 0.
            for place, rows in overlaps.items():
                own.index_copy_(1, rows, parcels[place])
            return own

        self._expected[channel].append(arrived)

    def receive(self, op: Op) -> Tensor:
        own = self._expected[self._channel(op)].popleft()()
        return (self._tensor.to_own.back if op.backward else self._tensor.from_own.there)(own)

    def finish_sends(self) -> None:
        for sending in self._sending.values():
            while sending:
                sending.popleft()()

    def _channel(self, op: Op) -> Channel:
        return channel_of(op, self._mesh.index, len(self._plan.stages))
