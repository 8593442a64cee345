"""A CPU's memory is the whole machine's, so of plans that are as good as tied the leanest runs."""

from collections.abc import Iterator, Sequence

from meshfit.training.price.prediction import Prediction, predict
from meshfit.training.search.best import best_of
from meshfit.training.search.space import Space
from meshfit.training.search.uneven.devices import QUICK
from meshfit.units import ceil_div

_TIED = 1.02  # Two runs of one plan differ by more.
_WORTH_GIB = 0.5


def frugal(fastest: Prediction, spaces: Sequence[Space]) -> Prediction:
    """The leanest of the plans that are tied with the `fastest` one of these `spaces`."""
    if not fastest.plan.cluster.on_cpu or fastest.plan.offloads or fastest.plan.job.memory_limit:
        return fastest
    rivals = (rival for space in spaces for rival in _rivals(space, fastest))
    tied = (each for each in rivals if each.fits and each.step_s <= _TIED * fastest.step_s)
    leanest = min(tied, key=_total_gib, default=fastest)
    return leanest if _total_gib(leanest) + _WORTH_GIB <= _total_gib(fastest) else fastest


def _rivals(space: Space, fastest: Prediction) -> Iterator[Prediction]:
    """The space's best, and the same with ever smaller micro-batches."""
    for best in (
        [fastest] if space.setting is fastest.setting else best_of([space], 1, QUICK).ranked
    ):
        yield best
        size = best.plan.micro_batch
        while size > 1 and not (space.pins.micro_batch or best.plan.pool):
            size = ceil_div(size, 2)
            yield predict(best.plan.replace(micro_batch=size), best.setting)


def _total_gib(prediction: Prediction) -> float:
    return prediction.peak_memory_gib * prediction.plan.world_size
