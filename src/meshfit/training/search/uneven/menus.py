"""The ways that one stage can choose from, and the fastest of them that fits its layers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from meshfit.training.layout import Layout
from meshfit.training.search.dealer import Held, held_by_stage
from meshfit.training.search.space import Space
from meshfit.training.search.uneven.teams import Sizing, Team, teams
from meshfit.training.search.uneven.ways import Way, ways


class Seat(NamedTuple):
    """What a stage's place in the pipeline means to it."""

    first: bool
    last: bool
    holds: Held


class Choice(NamedTuple):
    turns_s: float
    once_s: float
    way: Way
    layers: int


class Menu:
    """The ways of one kind of crew."""

    def __init__(self, space: Space, ranks: Sequence[int], sizing: Sizing, thorough: bool) -> None:
        self._space, self._thorough = space, thorough
        self.teams = teams(space, ranks, sizing, thorough)
        self.teams.sort(key=lambda team: team.least_layer_s)
        self._ways: dict[Team, list[Way]] = {}
        self._too_many: dict[tuple[Way, Seat], int] = {}
        self._best: dict[tuple[Seat, int], Choice | None] = {}

    @property
    def size(self) -> int:
        """How many teams and ways have been priced."""
        return len(self.teams) + sum(map(len, self._ways.values()))

    def refuse(self, way: Way, seat: Seat, layers: int) -> None:
        """The lines err on the roomy side, and these layers have turned out not to fit."""
        self._too_many[way, seat] = min(layers, self._too_many.get((way, seat), layers))
        self._best = {key: found for key, found in self._best.items() if key[0] != seat}

    def ways(self, team: Team) -> list[Way]:
        if team not in self._ways:
            self._ways[team] = sorted(ways(team, self._thorough), key=lambda way: sum(way.layer))
        return self._ways[team]

    def best(self, seat: Seat, layers: int) -> Choice | None:
        """The fastest way that fits so many layers."""
        if (seat, layers) not in self._best:
            best, best_s = None, math.inf
            for team in self.teams:
                for way in self.ways(team) if layers * team.least_layer_s < best_s else ():
                    if layers * sum(way.layer) >= best_s:
                        break
                    found = self.choice(way, seat, layers)
                    if found and found.turns_s + found.once_s < best_s:
                        best, best_s = found, found.turns_s + found.once_s
            self._best[seat, layers] = best
        return self._best[seat, layers]

    def choice(self, way: Way, seat: Seat, layers: int) -> Choice | None:
        needed = max(room.least_redone(layers, *seat) for room in way.rooms)
        redone = self._space.pinned_redone(layers)
        redone = min(layers, math.ceil(needed)) if redone is None else redone
        if needed > redone or layers >= self._too_many.get((way, seat), math.inf):
            return None
        ends = []
        if seat.first or seat.last:
            embedding, head = way.ends
            ends = [embedding] * seat.first + [head] * seat.last
        turns_s = layers * way.layer.turns_s + (redone and redone * way.redo_s)
        once = layers * way.layer.once_s + sum(cost.once_s for cost in ends)
        return Choice(turns_s + sum(cost.turns_s for cost in ends), once, way, layers)


def seats(order: Layout, micro_batches: int) -> list[Seat]:
    held = held_by_stage(order, micro_batches)
    return [Seat(index == 0, index == order.pp - 1, each) for index, each in enumerate(held)]
