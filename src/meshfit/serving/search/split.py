"""A prefill pool and a decode pool, each on the devices that suit it (Splitwise)."""

import math
from collections.abc import Sequence
from dataclasses import replace

from meshfit.serving.legal import why_not_split
from meshfit.serving.search.bounds import fewest_replicas
from meshfit.serving.search.cheapest import cheapest, screened
from meshfit.serving.search.design import Design
from meshfit.serving.search.family import Family
from meshfit.serving.search.judge import Judge
from meshfit.serving.search.order import Cost, Order, Part, cost_of, less
from meshfit.serving.search.problem import Problem
from meshfit.serving.search.workload import Workload
from meshfit.serving.support import platform

_DOING = "Trying prefill and decode pools"
_REPAIRS = 3


def cheapest_split(
    problem: Problem, designs: Sequence[Design], judge: Judge, bar: Cost
) -> Order | None:
    """First tokens depend on the prefill pool alone, or nearly, so that is sized first."""
    workload, best = problem.workload, None
    pairs = _pairs(problem, designs, bar)
    for _ in range(_REPAIRS):
        families = [Family(design, workload, judge, prefill) for design, prefill in pairs]
        if found := cheapest(families, judge, bar, _DOING):
            best, bar = found, found.cost
        pairs = [
            (family.design, prefill._replace(replicas=math.ceil(prefill.replicas * 1.06)))
            for family in families
            if (prefill := family.beside) and family.last_miss.late and not family.last_miss.slow
        ]
    return best


def _pairs(problem: Problem, designs: Sequence[Design], bar: Cost) -> list[tuple[Design, Part]]:
    """Each decoding design, with the cheapest prefill pool of its site and that of its devices."""
    floors = {
        design: floor for design in designs if (floor := _decode_floor(design)) and floor < bar
    }
    if not floors:
        return []
    trace = problem.workload.trace.take(problem.workload.servable)
    first_tokens = replace(trace, output_tokens=[1] * len(trace))
    workload = problem.workload.of(first_tokens)
    judge = Judge(workload)
    families = [Family(design, workload, judge) for design in designs]
    pairs: dict[tuple[Design, Part], None] = {}
    for group in _site, _devices:
        for key in dict.fromkeys(map(group, floors)):
            decoders = [design for design in floors if group(design) == key]
            room = less(bar, min(floors[design] for design in decoders))
            rivals = [family for family in families if group(family.design) == key]
            if order := screened(rivals, room, _DOING):
                prefill = order.parts[0]._replace(role="prefill")
                pairs |= {(each, prefill): None for each in decoders if _can_pass(prefill, each)}
    return list(pairs)


def _site(design: Design) -> object:
    """Caches pass only within a site, and between engines of one build."""
    return design.stocks[0].site, platform(design.devices[0])


def _devices(design: Design) -> object:
    return _site(design), frozenset(device.id for device in design.devices)


def _can_pass(prefill: Part, decoder: Design) -> bool:
    devices = [*prefill.design.devices, *decoder.devices]
    return not why_not_split(decoder.service, prefill.replica.setup, decoder.setup, devices)


def _decode_floor(design: Design) -> Cost | None:
    workload: Workload = design.problem.workload
    if why_not_split(design.service, design.setup, design.setup, design.devices):
        return None
    fewest = fewest_replicas(design.usual, workload, "decode")
    if fewest > design.most:
        return None
    return cost_of(design.problem, [design.lot._replace(replicas=max(1, math.ceil(fewest)))])
