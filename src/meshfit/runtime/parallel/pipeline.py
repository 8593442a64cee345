"""Pipeline parallelism: hidden states go on to the next stage, and their gradients come back.

Each rank sends its own tokens to the rank in the same place. Every rank knows every
micro-batch's length, so no shape is sent.
"""

from collections import defaultdict, deque

import torch
from torch import Tensor

from meshfit.runtime.batch import Batch
from meshfit.runtime.parallel.group import Wait
from meshfit.runtime.parallel.mesh import Mesh
from meshfit.runtime.parallel.tensor import TensorAxis
from meshfit.training.plan import Plan
from meshfit.training.schedule import Op
from meshfit.training.transfers import SENDS_IN_FLIGHT, Channel, channel_of

_SENDER, _RECEIVER = 0, 1  # Their places in a channel's group.


class Neighbours:
    def __init__(self, plan: Plan, mesh: Mesh, tensor: TensorAxis, dtype: torch.dtype) -> None:
        self._plan, self._mesh, self._tensor, self._dtype = plan, mesh, tensor, dtype
        self._sending: dict[Channel, deque[Wait]] = defaultdict(deque)
        self._expected: dict[Channel, deque[tuple[Tensor, Wait]]] = defaultdict(deque)

    def send(self, op: Op, stream: Tensor) -> None:
        channel, tensor = self._channel(op), self._tensor
        own = (tensor.from_own.back if op.backward else tensor.to_own.there)(stream.detach())
        sending = self._sending[channel]
        if len(sending) == SENDS_IN_FLIGHT:
            sending.popleft()()
        sent = own.to(self._dtype).contiguous()
        sending.append(self._mesh.group(channel).exchange({_RECEIVER: sent}, {}))

    def expect(self, op: Op, batch: Batch) -> None:
        channel, tokens = self._channel(op), batch.ids.shape[1] // self._tensor.group.size
        own = batch.ids.new_empty(1, tokens, self._plan.model.hidden, dtype=self._dtype)
        self._expected[channel].append(
            (own, self._mesh.group(channel).exchange({}, {_SENDER: own}))
        )

    def receive(self, op: Op) -> Tensor:
        own, wait = self._expected[self._channel(op)].popleft()
        wait()
        return (self._tensor.to_own.back if op.backward else self._tensor.from_own.there)(own)

    def finish_sends(self) -> None:
        for sending in self._sending.values():
            while sending:
                sending.popleft()()

    def _channel(self, op: Op) -> Channel:
        return channel_of(op, self._mesh.index, len(self._plan.stages))
