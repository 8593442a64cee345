"""Finds the fastest layouts that fit, by branch and bound."""

import heapq
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from meshfit.training.layout import Layout
from meshfit.training.price.prediction import Prediction, predict
from meshfit.training.search.advice import explain_no_fit
from meshfit.training.search.pin_checks import check_pins
from meshfit.training.search.placement import Candidate, as_plan
from meshfit.training.search.space import Space
from meshfit.training.search.tree import Node, Tree

# The usual choices are always settled. So many further nodes are opened for the unusual ones: on
# a small cluster nearly always enough to settle those too.
_SMALL_CLUSTER, _SMALL_FURTHER, _FURTHER = 16, 12_000, 600


class Found(NamedTuple):
    ranked: list[Prediction]  # Best first.
    # Whether no plan that the pins and the engine allow can be faster than the first.
    proven: bool


class _Entry(NamedTuple):
    least_s: float
    order: int
    space: Space
    node: Node


def search(spaces: Sequence[Space], top: int = 5, exhaustive: bool = False) -> Found:
    """The `top` fastest plans, no two with the same widths.

    Where there are few widths to choose from, plans may instead differ in their ZeRO level.
    """
    for space in spaces:
        check_pins(space)
    found = fastest(spaces, top, exhaustive)
    if not found.ranked:
        raise explain_no_fit(spaces)
    return found


def fastest(spaces: Sequence[Space], top: int, exhaustive: bool = False) -> Found:
    """Without `search`'s errors: where nothing fits, there are no plans."""
    small = spaces[0].setting.cluster.size <= _SMALL_CLUSTER
    return _Search(spaces, top).run(
        math.inf if exhaustive else _SMALL_FURTHER if small else _FURTHER
    )


class _Search:
    def __init__(self, spaces: Sequence[Space], top: int) -> None:
        widths = {(at.dp, at.pp, at.split.tp) for space in spaces for at in space.widths}
        self._spaces, self._top, self._few = spaces, top, len(widths) < top
        self._order = itertools.count()
        self._best: dict[Hashable, _Entry] = {}
        self._cutoff_s = math.inf  # The time of the last plan that would be shown.
        self._put_off: list[_Entry] = []

    def run(self, further: float) -> Found:
        roots = [
            e
            for space in self._spaces
            for e in self._entries(space, Tree(space, self._few).roots(), 0.0)
        ]
        self._open(roots, math.inf, usual_only=True)
        # The unusual choices: first under the widths that are ahead, where they help the most.
        left = []
        for kind in [*map(self._kind, (entry.node.layout for entry in self._ranked())), None]:
            now: list[_Entry] = []
            later: list[_Entry] = []
            for entry in self._put_off:
                mine = kind is None or (
                    entry.node.has_widths and self._kind(entry.node.layout) == kind
                )
                (now if mine else later).append(entry)
            self._put_off = later
            further = self._open(now, further if self._best else math.inf, usual_only=False)
            left += now
        ranked = self._ranked()
        plans = [(e.space, e.node.below) for e in ranked if isinstance(e.node.below, Candidate)]
        return Found(
            [predict(as_plan(space, found.stages), space.setting) for space, found in plans],
            proven=all(entry.least_s >= ranked[0].least_s for entry in left if ranked),
        )

    def _kind(self, layout: Layout) -> Hashable:
        return layout.dp, layout.pp, *layout.split[:3], layout.zero * self._few

    def _ranked(self) -> list[_Entry]:
        return sorted(self._best.values())[: self._top]

    def _entries(self, space: Space, nodes: Iterable[Node], floor_s: float) -> Iterable[_Entry]:
        for node in nodes:
            least_s = max(node.least_s, 0.0 if isinstance(node.below, Candidate) else floor_s)
            if least_s < self._cutoff_s:
                yield _Entry(least_s, next(self._order), space, node)

    def _open(self, heap: list[_Entry], most: float, usual_only: bool) -> float:
        """Opens nodes, least bound first, until none can matter. Gives what is left of `most`."""
        heapq.heapify(heap)
        while heap and heap[0].least_s < self._cutoff_s and most > 0:
            entry = heapq.heappop(heap)
            least_s, _, space, node = entry
            rival = self._best.get(kind := self._kind(node.layout))
            settled = rival is not None and rival.least_s <= least_s
            if isinstance(node.below, Candidate):
                if not settled:
                    self._keep(kind, entry)
            elif node.unusual and usual_only:
                self._put_off.append(entry)
            elif self._few or not (settled and node.has_widths):
                most -= 1
                for child in self._entries(space, node.below(), least_s):
                    heapq.heappush(heap, child)
        return most

    def _keep(self, kind: Hashable, leaf: _Entry) -> None:
        self._best[kind] = leaf
        if len(self._best) >= self._top:
            self._cutoff_s = self._ranked()[-1].least_s
