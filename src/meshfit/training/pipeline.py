"""Runs a schedule table against a clock."""

from collections.abc import Sequence
from typing import NamedTuple

from meshfit.training.layout import Layout
from meshfit.training.schedule import turn_numbers


class StageClock(NamedTuple):
    """One stage's seconds."""

    turns: Sequence[float]  # By the numbers that `turn_numbers` gives.
    start: float
    # From the end of a turn until its result reaches the next stage, and the one before.
    onward: float
    backward: float


def run_table(layout: Layout, clocks: Sequence[StageClock], count: int) -> list[list[float]]:
    """When each stage ends each of its turns, which start once it is free and their input is in."""
    stages, passes = len(clocks), layout.chunks * count
    orders = [turn_numbers(layout, index, count) for index in range(stages)]
    # When each turn's input arrives; negative until that is known.
    ready = [[-1.0] * (2 * passes) + [0.0] * passes for _ in clocks]
    ready[0][:count] = ready[-1][2 * passes - count : 2 * passes] = [0.0] * count
    ends = [[0.0] * (3 * passes) for _ in clocks]
    free_at, done = [clock.start for clock in clocks], [0] * stages
    waiting = set(range(stages))
    while waiting:
        index = waiting.pop()
        order, inputs, ended = orders[index], ready[index], ends[index]
        durations, _, onward_s, backward_s = clocks[index]
        now, position, last = free_at[index], done[index], len(order)
        after, before = (index + 1) % stages, (index - 1) % stages
        # From the last stage a micro-batch goes on to the first one's next chunk, and back.
        up, down = count * (after == 0), count * (index == 0)
        while position < last and (arrival := inputs[turn := order[position]]) >= 0:
            ended[turn] = now = (now if now > arrival else arrival) + durations[turn]
            if turn + up < passes:
                ready[after][turn + up] = now + onward_s
                waiting.add(after)
            elif passes + down <= turn < 2 * passes:
                ready[before][turn - down] = now + backward_s
                waiting.add(before)
            position += 1
        free_at[index], done[index] = now, position
    if done != [len(order) for order in orders]:
        raise RuntimeError("the schedule's stages wait for each other for ever")
    return ends
