"""The drafts that are one change away: a layer moved, a row moved, or a stage run another way."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from meshfit.training.search.space import Space
from meshfit.training.search.uneven.dealing import Draft
from meshfit.training.search.uneven.menus import Menu, seats
from meshfit.training.search.uneven.ways import Way

_SHORT = 4  # Stages, among any two of which a layer is moved.


def nearby(space: Space, draft: Draft, menus: Sequence[Menu], ways_each: int) -> Iterator[Draft]:
    stages, layers = range(len(draft.shape)), draft.layers
    pairs: Iterable[tuple[int, int]] = itertools.permutations(stages, 2)
    if len(stages) > _SHORT:
        busy = sorted(stages, key=lambda i: layers[i] * sum(draft.ways[i].layer))
        pairs = itertools.product({busy[-1], 0, stages[-1]}, busy[:2])
    for giver, taker in () if space.pins.layers_per_stage else pairs:
        if layers[giver] > draft.order.chunks and giver != taker:
            moved = tuple(n - (i == giver) + (i == taker) for i, n in enumerate(layers))
            yield draft._replace(layers=moved)
    # Stages that have the same way change together, and in a short pipeline also alone.
    groups = [[i for i in stages if draft.ways[i] is way] for way in dict.fromkeys(draft.ways)]
    groups += [[i] for i in stages if len(stages) <= _SHORT and [i] not in groups]
    for group in groups:
        for way in _other_ways(space, draft, group[0], menus[group[0]], ways_each):
            ways = tuple(way if i in group else old for i, old in enumerate(draft.ways))
            yield draft._replace(ways=ways)


def _other_ways(space: Space, draft: Draft, index: int, menu: Menu, most: int) -> Iterator[Way]:
    way, layers = draft.ways[index], draft.layers[index]
    team, seat = way.team, seats(draft.order, way.team.count)[index]
    every = (menu.choice(w, seat, layers) for t in menu.teams for w in menu.ways(t))
    ranked = sorted(filter(None, every), key=lambda choice: choice.turns_s + choice.once_s)
    yield from (c.way for c in ranked[:most] if c.way is not way)
    # A row goes from the fullest replica of one kind to the emptiest of another.
    members = sorted(range(len(team.rows)), key=team.rows.__getitem__)
    givers = {team.kinds[i]: i for i in members if team.rows[i]}.values()
    takers = {team.kinds[i]: i for i in reversed(members)}.values()
    for giver, taker in itertools.product(givers, takers):
        if team.kinds[giver] != team.kinds[taker]:
            rows = tuple(n - (i == giver) + (i == taker) for i, n in enumerate(team.rows))
            other = team.with_rows(rows)
            if space.pins.micro_batch in (None, other.layout.micro_batch):
                layout = way.layout._replace(micro_batch=other.layout.micro_batch)
                yield Way(other, layout, way.sharing)
