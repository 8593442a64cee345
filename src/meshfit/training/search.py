"""Finds the fastest layouts that fit, by branch and bound."""

import heapq
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from meshfit.training.advice import explain_no_fit
from meshfit.training.bounds import Bounds
from meshfit.training.layout import Layout
from meshfit.training.leanest import could_fit
from meshfit.training.placement import Candidate, Placer, as_plan, placements
from meshfit.training.prediction import Prediction, predict
from meshfit.training.space import Space
from meshfit.training.step_time import Step, even_lanes


class _Node(NamedTuple):
    """No plan below it is faster than `least_s`. A leaf has a plan, and that is its time."""

    least_s: float
    layout: Layout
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

    def kind(layout: Layout) -> Hashable:
        return layout.dp, layout.pp, *layout.split[:3], layout.zero * few

    heap: list[tuple[float, int, Space, _Node]] = []
    order = itertools.count()

    def push(space: Space, nodes: Iterable[_Node], floor_s: float) -> None:
        for node in nodes:
            is_leaf = isinstance(node.below, Candidate)
            heapq.heappush(
                heap,
                (node.least_s if is_leaf else max(floor_s, node.least_s), next(order), space, node),
            )

    for space in spaces:
        push(space, _Tree(space).roots(), 0.0)
    found: dict[Hashable, tuple[Space, Candidate]] = {}
    while heap and len(found) < top:
        least_s, _, space, node = heapq.heappop(heap)
        if isinstance(node.below, Candidate):
            found.setdefault(kind(node.layout), (space, node.below))
        elif few or not _is_settled(node, kind(node.layout) in found):
            push(space, node.below(), least_s)
    return list(found.values())


def _is_settled(node: _Node, kind_found: bool) -> bool:
    """Whether a faster plan of this node's widths is already out. A root's are still open."""
    return kind_found and not (isinstance(node.below, partial) and node.below.args[:1] == (0,))


class _Tree:
    def __init__(self, space: Space) -> None:
        self._space, self._setting, bounds = space, space.setting, Bounds(space.setting)
        self._of_widths = bounds.of_widths
        self._bounds = (
            bounds.of_experts,
            bounds.of_micro_batch,
            bounds.of_schedule,
            bounds.of_sharding,
        )

    def roots(self) -> Iterator[_Node]:
        for layout in self._space.widths:
            yield _Node(self._of_widths(layout), layout, partial(self._choose, 0, layout))

    def _choose(self, level: int, parent: Layout) -> Iterator[_Node]:
        space, last = self._space, level == len(self._bounds) - 1
        for layout in space.levels[level](parent):
            if could_fit(space, layout, sharded=last):
                below = (
                    partial(self._place, layout)
                    if last
                    else partial(self._choose, level + 1, layout)
                )
                yield _Node(self._bounds[level](layout), layout, below)
            elif space.levels[level] == space.with_micro_batch:  # A larger one needs more still.
                break

    def _place(self, layout: Layout) -> Iterator[_Node]:
        lanes = even_lanes(self._setting, layout)
        for placer, candidates in placements(self._space, layout):
            yield from self._priced(layout, candidates)
            if layout.pp > 1:
                slowest_s = placer.slowest_stage_s(placer.balanced()[0])
                yield _Node(
                    len(lanes[0].loads) * slowest_s, layout, partial(self._nearby, layout, placer)
                )

    def _nearby(self, layout: Layout, placer: Placer) -> Iterator[_Node]:
        count = len(even_lanes(self._setting, layout)[0].loads)
        for counts in placer.nearby():
            below = partial(self._priced, layout, map(placer.place, [counts]))
            yield _Node(count * placer.slowest_stage_s(counts), layout, below)

    def _priced(self, layout: Layout, candidates: Iterable[Candidate]) -> Iterator[_Node]:
        lanes = even_lanes(self._setting, layout)
        for candidate in candidates:
            if candidate.fits:
                step = Step(self._setting, candidate.stages, lanes)
                yield _Node(step.least_s, layout, partial(_leaf, step, layout, candidate))


def _leaf(step: Step, layout: Layout, candidate: Candidate) -> list[_Node]:
    return [_Node(step.total_s, layout, candidate)]
