"""Work for ranks of which one is slow."""

import time

from meshfit.runtime.executor import Executor
from meshfit.runtime.loop import train_rank


def train_with_a_slow_last_rank(run, world, emit):
    """It takes four times as long over each unit."""
    compute = Executor._compute

    def slowly(*arguments):
        start_s = time.perf_counter()
        compute(*arguments)
        time.sleep(3 * (time.perf_counter() - start_s))

    if world.rank == world.size - 1:
        Executor._compute = slowly
    return train_rank(run, world, emit)
