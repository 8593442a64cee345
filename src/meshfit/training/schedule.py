"""The schedule table, which the cost model prices and the runtime executes.

A stage's step is a list of turns, each one micro-batch through one chunk in one direction.
A turn is a list of operations on single units.
"""

from enum import Enum
from typing import NamedTuple

from meshfit.training.plan import EMBEDDING, Plan, Stage


class Do(Enum):
    GATHER = "start to fetch the unit's whole weights; its forward or backward waits for them"
    RELEASE = "free the gathered weights"
    FORWARD = "run the unit, and keep what its backward needs"
    BACKWARD = "add the unit's gradients; the head computes its loss here, in chunks"
    REDUCE = "wait for the last reduction, then start to sum this unit's over the replicas"
    RECEIVE = "wait for the unit's input, or its output's gradient, from a neighbouring stage"
    SEND = "start to send the unit's output, or its input's gradient"
    UPDATE = "clip the gradients and apply them"


class Op(NamedTuple):
    do: Do
    micro_batch: int = 0
    unit: int = 0


class Turn(NamedTuple):
    backward: bool
    micro_batch: int
    chunk: int = 0


def in_flight(plan: Plan, index: int, micro_batches: int) -> int:
    """The most micro-batches whose activations stage `index` holds at once."""
    return min(micro_batches, len(plan.stages) - index)


def turns(plan: Plan, index: int, micro_batches: int) -> list[Turn]:
    """1F1B: fill the pipeline with forwards, then one backward for each further forward."""
    ahead = in_flight(plan, index, micro_batches)
    order = [Turn(False, micro_batch) for micro_batch in range(ahead)]
    for micro_batch in range(micro_batches):
        order.append(Turn(True, micro_batch))
        if micro_batch + ahead < micro_batches:
            order.append(Turn(False, micro_batch + ahead))
    return order


def operations(plan: Plan, stage: Stage, turn: Turn, micro_batches: int) -> list[Op]:
    """Weights are fetched one unit ahead of their use, so that transfers overlap compute."""
    units = list(plan.chunk_units(stage.chunks[turn.chunk]))
    first, last = (plan.head, EMBEDDING) if turn.backward else (EMBEDDING, plan.head)
    if turn.backward:
        units.reverse()
    gathered, released = _fetched(plan, stage, turn, units)
    reduces = stage.dp > 1 and (stage.sharding >= 2 or turn.micro_batch == micro_batches - 1)

    steps = [(Do.GATHER, units[0])] if units[0] in gathered else []
    if units[0] != first:
        steps.append((Do.RECEIVE, units[0]))
    for unit, following in zip(units, [*units[1:], None], strict=True):
        if following is not None and following in gathered:
            steps.append((Do.GATHER, following))
        steps.append((Do.BACKWARD if turn.backward else Do.FORWARD, unit))
        if following is None and unit != last:
            steps.append((Do.SEND, unit))
        if unit in released:
            steps.append((Do.RELEASE, unit))
        if turn.backward and reduces:
            steps.append((Do.REDUCE, unit))
    return [Op(do, turn.micro_batch, unit) for do, unit in steps]


def _fetched(plan: Plan, stage: Stage, turn: Turn, units: list[int]) -> tuple[set[int], set[int]]:
    """The units whose weights the turn gathers, and those whose weights it releases."""
    if stage.sharding < 3:
        # Levels 1 and 2 keep whole weights, but each replica has updated only its own slice.
        stale = stage.sharding > 0 and not turn.backward and turn.micro_batch == 0
        return set(units) if stale else set(), set()
    # The head's backward follows its forward at once, and reads a tied embedding too.
    held = {plan.head, EMBEDDING} if plan.shares_embedding(stage) else {plan.head}
    return (set(units) - held, set(units)) if turn.backward else (set(units), set(units) - held)


def table(plan: Plan, index: int, micro_batches: int) -> list[Op]:
    """Everything that stage `index` does in one step, in order."""
    stage = plan.stages[index]
    every_turn = turns(plan, index, micro_batches)
    passes = [op for turn in every_turn for op in operations(plan, stage, turn, micro_batches)]
    return [*passes, Op(Do.UPDATE)]


def evaluation_table(plan: Plan, index: int, micro_batches: int) -> list[Op]:
    """Forward passes alone. Nothing stays gathered, since no backward follows."""
    stage, ops = plan.stages[index], []
    for micro_batch in range(micro_batches):
        turn = Turn(False, micro_batch)
        ops += operations(plan, stage, turn, micro_batches)
        if stage.sharding == 3:
            gathered, released = _fetched(plan, stage, turn, plan.units(stage))
            ops += [Op(Do.RELEASE, micro_batch, unit) for unit in sorted(gathered - released)]
    return ops
