"""The transfers between stages: when each receive may start, and that none waits for ever.

The rules are NCCL's. A channel is one communicator that carries one direction between two
stages. It has no tags, so the nth send meets the nth receive, and a send is not over until its
receive has started.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from meshfit.errors import RunError
from meshfit.training.schedule import Do, Op

# Before a channel starts one send more than this, it waits for its oldest.
SENDS_IN_FLIGHT = 2

Tables = Sequence[Sequence[Op]]


class Channel(NamedTuple):
    sender: int
    receiver: int
    backward: bool


def channel_of(op: Op, stage: int, stages: int) -> Channel:
    step = -1 if op.backward else 1
    if op.do is Do.SEND:
        return Channel(stage, (stage + step) % stages, op.backward)
    return Channel((stage - step) % stages, stage, op.backward)


def executable(tables: Tables) -> list[list[Op]]:
    """Every stage's table with its receives started early, once it is sure to finish."""
    early = _expecting_early(tables)
    check_finishes(early)
    return early


def check_finishes(tables: Tables) -> None:
    deque(_in_an_order_that_runs(tables, started=Do.EXPECT), maxlen=0)


def _expecting_early(tables: Tables) -> list[list[Op]]:
    """A receive starts when the one before it is over, so that it overlaps a turn's compute.

    But it never starts before a send of its own stage that it depends on. Waiting on a GPU, it
    would hold up any call that synchronises the device, and with that the send.
    """
    # For each stage, how far it knows each stage to have come: a vector clock.
    known = [[0] * len(tables) for _ in tables]
    travelling: dict[Channel, deque[list[int]]] = defaultdict(deque)
    starts: list[dict[int, Op]] = [{} for _ in tables]
    received_at = [0] * len(tables)
    for stage, position, op in _in_an_order_that_runs(tables, started=None):
        channel = channel_of(op, stage, len(tables))
        if op.do is Do.SEND:
            known[stage][stage] = position + 1
            travelling[channel].append(known[stage].copy())
        else:
            theirs = travelling[channel].popleft()
            starts[stage][max(received_at[stage], theirs[stage])] = op._replace(do=Do.EXPECT)
            known[stage] = list(map(max, known[stage], theirs))
            received_at[stage] = position + 1
    return [
        [op for at, own in enumerate(table) for op in (expected.get(at), own) if op]
        for table, expected in zip(tables, starts, strict=True)
    ]


def _in_an_order_that_runs(tables: Tables, started: Do | None) -> Iterator[tuple[int, int, Op]]:
    """Each transfer's stage, position and operation. Without `started`, no send ever waits."""
    kinds, stages = (Do.SEND, Do.RECEIVE, started), len(tables)
    left = [deque(pair for pair in enumerate(table) if pair[1].do in kinds) for table in tables]
    sent: dict[Channel, list[Op]] = defaultdict(list)
    done: Counter[tuple[Do, Channel]] = Counter()

    def can_run(op: Op, channel: Channel) -> bool:
        if op.do is Do.SEND:
            return not started or len(sent[channel]) - done[started, channel] < SENDS_IN_FLIGHT
        if op.do is started:
            return True
        number = done[Do.RECEIVE, channel]
        return number < len(sent[channel]) and (not started or number < done[started, channel])

    waiting = set(range(stages))
    while waiting:
        stage = waiting.pop()
        while left[stage]:
            position, op = left[stage][0]
            if not can_run(op, channel := channel_of(op, stage, stages)):
                break
            if op.do is Do.SEND:
                sent[channel].append(op)
            elif op.do is Do.RECEIVE:
                _check_meets(sent[channel][done[Do.RECEIVE, channel]], op, stage)
            done[op.do, channel] += 1
            waiting |= {channel.sender, channel.receiver} - {stage}
            left[stage].popleft()
            yield stage, position, op
    stuck = [f"stage {i} to {_told(ops[0][1])}" for i, ops in enumerate(left) if ops]
    stuck += [
        f"stage {channel.sender} to {_told(ops[done[Do.RECEIVE, channel]])}"
        for channel, ops in sent.items()
        if not stuck and len(ops) > done[Do.RECEIVE, channel]
    ]
    if stuck:
        raise RunError(f"The schedule would wait for ever: {', '.join(stuck)}.")


def _check_meets(send: Op, receive: Op, stage: int) -> None:
    meant = send._replace(do=Do.RECEIVE, unit=send.unit + (-1 if send.backward else 1))
    if meant != receive:
        raise RunError(
            f"The schedule is out of order: stage {stage} would {_told(meant)} where it means to "
            f"{_told(receive)}."
        )


def _told(op: Op) -> str:
    what = "the gradient" if op.backward else "the activations"
    return f"{op.do.name.lower()} {what} of micro-batch {op.micro_batch} at unit {op.unit}"
