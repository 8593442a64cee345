"""The transfers between stages: when each receive may start, and that none waits for ever.

The rules are NCCL's. A channel is one communicator that carries one direction between two
stages. It has no tags, so the nth send meets the nth receive, and a send is not over until its
receive has started. On a GPU, any computation may also wait for all the transfers that its stage
has started: loading a kernel does, and so does freeing memory.
"""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from meshfit.errors import RunError
from meshfit.training.schedule import TURNS, Do, Op

# Before a channel starts one send more than this, it waits for its oldest.
SENDS_IN_FLIGHT = 2

_TRANSFERS = (Do.SEND, Do.RECEIVE)

Tables = Sequence[Sequence[Op]]
Starts = list[tuple[int, Op]]  # Receives, each with the position before which it starts.


class Channel(NamedTuple):
    sender: int
    receiver: int
    backward: bool


def channel_of(op: Op, stage: int, stages: int) -> Channel:
    step = -1 if op.backward else 1
    if op.do is Do.SEND:
        return Channel(stage, (stage + step) % stages, op.backward)
    return Channel((stage - step) % stages, stage, op.backward)


def executable(tables: Tables, on_gpu: bool) -> list[list[Op]]:
    """Every stage's table with its receives started early, once it is sure to finish."""
    early = []
    for table, starts in zip(tables, (_in_step if on_gpu else _at_once)(tables), strict=True):
        before: dict[int, list[Op]] = defaultdict(list)
        for position, receive in starts:
            before[position].append(receive._replace(do=Do.EXPECT))
        early.append([op for at, own in enumerate(table) for op in (*before.get(at, ()), own)])
    check_finishes(early, on_gpu)
    return early


def check_finishes(tables: Tables, on_gpu: bool) -> None:
    kinds = (*_TRANSFERS, Do.EXPECT, *(TURNS if on_gpu else ()))
    deque(_in_an_order_that_runs(tables, kinds), maxlen=0)


def _at_once(tables: Tables) -> list[Starts]:
    """Each receive starts when the one before it on its channel is over."""
    found = []
    for table in tables:
        starts, free_at = [], {False: 0, True: 0}
        for at, op in enumerate(table):
            if op.do is Do.RECEIVE:
                starts.append((free_at[op.backward], op))
                free_at[op.backward] = at + 1
        found.append(starts)
    return found


def _in_step(tables: Tables) -> list[Starts]:
    """Each receive starts when its send does, on a clock where every unit takes one tick.

    Then whatever a computation might wait for needs only computations of earlier ticks.
    """
    computing = [[at for at, op in enumerate(table) if op.do in TURNS] for table in tables]
    # For each stage: after so many computations, it has been idle for so many ticks in all.
    idle = [[(0, 0)] for _ in tables]
    travelling: dict[Channel, deque[int]] = defaultdict(deque)
    arrivals: list[Starts] = [[] for _ in tables]
    for stage, position, op in _in_an_order_that_runs(tables, _TRANSFERS):
        channel, done = channel_of(op, stage, len(tables)), bisect_left(computing[stage], position)
        if op.do is Do.SEND:
            travelling[channel].append(done + idle[stage][-1][1])
        else:
            arrivals[stage].append((tick := travelling[channel].popleft(), op))
            idle[stage].append((done, max(idle[stage][-1][1], tick - done)))
    found = []
    for table, positions, waits, sent in zip(tables, computing, idle, arrivals, strict=True):
        ticks = [n + waits[bisect_left(waits, (n + 1,)) - 1][1] for n in range(len(positions))]
        # Straight after the computation before, and after its send.
        gaps = [0, *(at + 1 + _sends_at(table, at + 1) for at in positions)]
        found.append([(gaps[bisect_left(ticks, tick)], op) for tick, op in sent])
    return found


def _sends_at(table: Sequence[Op], position: int) -> bool:
    return position < len(table) and table[position].do is Do.SEND


def _in_an_order_that_runs(tables: Tables, kinds: Sequence[Do]) -> Iterator[tuple[int, int, Op]]:
    """The stage, position and operation of each of those kinds. Without EXPECT, no send waits."""
    stages, buffered = len(tables), Do.EXPECT not in kinds
    left = [deque(pair for pair in enumerate(table) if pair[1].do in kinds) for table in tables]
    sent: dict[Channel, list[Op]] = defaultdict(list)
    done: Counter[tuple[Do, Channel]] = Counter()
    # Transfers that only one end has started: sends count up, and receives down.
    unmet: Counter[Channel] = Counter()

    def can_run(stage: int, op: Op, channel: Channel) -> bool:
        if op.do is Do.SEND:
            return buffered or unmet[channel] < SENDS_IN_FLIGHT
        if op.do is Do.RECEIVE:
            number = done[Do.RECEIVE, channel]
            return number < len(sent[channel]) and (buffered or number < done[Do.EXPECT, channel])
        ends = (c.sender if count > 0 else c.receiver for c, count in unmet.items() if count)
        return op.do is Do.EXPECT or stage not in ends

    waiting = set(range(stages))
    while waiting:
        stage = waiting.pop()
        while left[stage]:
            position, op = left[stage][0]
            if not can_run(stage, op, channel := channel_of(op, stage, stages)):
                break
            if op.do is Do.SEND:
                sent[channel].append(op)
            elif op.do is Do.RECEIVE:
                _check_meets(sent[channel][done[Do.RECEIVE, channel]], op, stage)
            done[op.do, channel] += 1
            unmet[channel] += (op.do is Do.SEND) - (op.do is Do.EXPECT)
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
    verb = "compute" if op.do in TURNS else op.do.name.lower()
    return f"{verb} {what} of micro-batch {op.micro_batch} at unit {op.unit}"
