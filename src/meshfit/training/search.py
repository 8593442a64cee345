"""Finds the fastest layouts that fit, by branch and bound."""

import heapq
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from meshfit.training.advice import explain_no_fit
from meshfit.training.bounds import Bounds
from meshfit.training.layout import Layout
from meshfit.training.leanest import could_fit
from meshfit.training.placement import Candidate, as_plan, nearby, place, place_to_fit
from meshfit.training.prediction import Prediction, predict
from meshfit.training.sketch import Counts, Sketch
from meshfit.training.space import Space
from meshfit.training.step_time import Step, even_lanes


class _Node(NamedTuple):
    """No plan below it is faster than `least_s`. A leaf has a plan, and that is its time."""

    least_s: float
    # None until the widths are all chosen.
    layout: Layout | None
    below: Callable[[], Iterable["_Node"]] | Candidate


def search(spaces: Sequence[Space], top: int = 5) -> list[Prediction]:
    """The `top` fastest plans, best first, no two with the same widths.

    Where there are few widths to choose from, plans may instead differ in their ZeRO level.
    """
    for space in spaces:
        space.check()
    found = [predict(as_plan(space, c.stages), space.setting) for space, c in fastest(spaces, top)]
    if not found:
        raise explain_no_fit(spaces)
    return found


def fastest(spaces: Sequence[Space], top: int) -> list[tuple[Space, Candidate]]:
    """The node with the least bound is opened next, so leaves come out in order of their time."""
    few = len({(at.dp, at.pp, at.split.tp) for space in spaces for at in space.widths}) < top
    heap: list[tuple[float, int, Space, _Node]] = []
    order = itertools.count()

    def kind(layout: Layout) -> Hashable:
        return layout.dp, layout.pp, *layout.split[:3], layout.zero * few

    def push(space: Space, nodes: Iterable[_Node], floor_s: float) -> None:
        for node in nodes:
            least_s = max(node.least_s, 0.0 if isinstance(node.below, Candidate) else floor_s)
            if least_s < math.inf:
                heapq.heappush(heap, (least_s, next(order), space, node))

    for space in spaces:
        push(space, _Tree(space).roots(), 0.0)
    found: dict[Hashable, tuple[Space, Candidate]] = {}
    while heap and len(found) < top:
        least_s, _, space, (_, layout, below) = heapq.heappop(heap)
        if layout and isinstance(below, Candidate):
            found.setdefault(kind(layout), (space, below))
        elif callable(below) and (few or layout is None or kind(layout) not in found):
            push(space, below(), least_s)
    return list(found.values())


class _Tree:
    """Each method makes one more choice, and gives a tighter bound than the one before."""

    def __init__(self, space: Space) -> None:
        self._space, self._setting, self._bounds = space, space.setting, Bounds(space.setting)

    def roots(self) -> Iterator[_Node]:
        for layout in self._space.widths:
            yield _Node(self._bounds.of_widths(layout), None, partial(self._experts, layout))

    def _experts(self, parent: Layout) -> Iterator[_Node]:
        for layout in self._space.with_experts(parent):
            yield _Node(
                self._bounds.of_experts(layout), layout, partial(self._micro_batches, layout)
            )

    def _micro_batches(self, parent: Layout) -> Iterator[_Node]:
        for layout in self._space.with_micro_batch(parent):
            if not could_fit(self._space, layout):  # A larger one needs more still.
                break
            yield _Node(
                self._bounds.of_micro_batch(layout), layout, partial(self._shardings, layout)
            )

    def _shardings(self, parent: Layout) -> Iterator[_Node]:
        for layout in self._space.with_sharding(parent):
            sketch = Sketch(self._space, layout)
            yield _Node(sketch.bottleneck_s, layout, partial(self._schedules, sketch, layout))

    def _schedules(self, sketch: Sketch, parent: Layout) -> Iterator[_Node]:
        for layout in self._space.with_schedule(parent):
            yield _Node(sketch.scheduled_s(layout), layout, partial(self._splits, sketch, layout))

    def _splits(self, sketch: Sketch, layout: Layout) -> Iterator[_Node]:
        balanced = sketch.splits(layout)
        for counts in balanced:
            yield _Node(
                sketch.split_s(layout, counts), layout, partial(self._placed, layout, counts, True)
            )
        yield _Node(
            sketch.any_split_s(layout), layout, partial(self._nearby, sketch, layout, balanced)
        )

    def _nearby(self, sketch: Sketch, layout: Layout, balanced: list[Counts]) -> Iterator[_Node]:
        for counts in nearby(self._space, layout, balanced):
            yield _Node(
                sketch.split_s(layout, counts), layout, partial(self._placed, layout, counts, False)
            )

    def _placed(self, layout: Layout, counts: Counts, movable: bool) -> Iterator[_Node]:
        candidate = (place_to_fit if movable else place)(self._space, layout, counts)
        if candidate.fits:
            step = Step(self._setting, candidate.stages, even_lanes(self._setting, layout))
            yield _Node(step.least_s, layout, lambda: [_Node(step.total_s, layout, candidate)])
