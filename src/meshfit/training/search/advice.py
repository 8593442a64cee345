"""When nothing fits: by how much, and the smallest changes that would."""

import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from meshfit.errors import MeshfitError, NoFitError
from meshfit.hardware import catalogue
from meshfit.hardware.cluster import MAX_DEVICES
from meshfit.hardware.device import Device
from meshfit.hardware.shorthand import parse_shorthand
from meshfit.training.job import MAX_GLOBAL_BATCH
from meshfit.training.price.prediction import Prediction
from meshfit.training.search.leanest import fits, leanest
from meshfit.training.search.offloading import leanest_offloaded, offloaded
from meshfit.training.search.pin_checks import check_pins
from meshfit.training.search.space import Space
from meshfit.training.tiers import Offload
from meshfit.units import GIB, ceil_div, plural

_SHORTEST_USEFUL = 16
_MOST_COPIES, _MOST_COUNTS = 1024, 16
_LEAST_STATE_BYTES = 8  # Of a parameter, in pure bf16.
_TIER_PINS = ("offload", "offload_activations")

Change = Callable[[Space], Space]


def explain_no_fit(spaces: Sequence[Space]) -> NoFitError:
    if spaces[0].must_stream:
        return _explain_offloaded(spaces)
    nearest = ((space.setting, found.tightest) for space in spaces if (found := leanest(space)))
    setting, rank = min(nearest, key=lambda pair: pair[1].excess_gib)
    model, cluster = setting.model, setting.cluster
    memory = rank.memory
    state_gib = (memory.weights + memory.gradients + memory.optimizer) / GIB
    changes = [*_without_pins(spaces), *_shorter(spaces), *_offloading(spaces[0])]
    changes += _in_4_bits(spaces)
    if setting.memory_margin and _fits(
        spaces, lambda s: replace(s, setting=s.setting.changed(memory_margin=0.0))
    ):
        changes.append("use --memory-margin 0, at some risk")
    if setting.job.memory_limit and rank.needed_gib < rank.device.memory_gib:
        changes.append("raise --memory-limit")
    elif cluster.on_cpu:
        usable_gib = rank.device.memory_gib * setting.constants.usable_share
        host_gib = rank.device.memory_gib * cluster.size * memory.total_gib / usable_gib
        changes.append(f"use a machine with {math.ceil(host_gib):,} GiB of memory")
    else:
        changes += _more_devices(spaces[0])
    fix = f"To fit, {'; or '.join(changes)}." if changes else "Use a smaller model."
    return NoFitError(
        f"{model.name} does not fit {cluster.name}. The leanest layout needs "
        f"{rank.shortfall}. Weights, gradients and optimizer state take {state_gib:,.2f} GiB. {fix}"
    )


def _explain_offloaded(spaces: Sequence[Space]) -> NoFitError:
    space, setting = spaces[0], spaces[0].setting
    start = f"{setting.model.name} does not fit {setting.cluster.name}."
    if roomy := _frugal(space):
        free = replace(space, pins=space.pins.replace(**dict.fromkeys(_TIER_PINS)))
        typed = [flag for name, flag in space.pins.flags.items() if name in _TIER_PINS]
        fixes = [f"drop {' and '.join(typed)}"] if offloaded(free) else list(_offloading(free))
        cause = "It has to offload, but its --host-memory is not given"
        if roomy.host_shortfalls:
            cause = f"A node needs {' and '.join(roomy.host_shortfalls)}"
        return NoFitError(f"{start} {cause}. To fit, {'; or '.join(fixes)}.")
    if (lean := leanest_offloaded(space)) is None:
        return NoFitError(f"{start} No layout that offloads meets the pins. Drop one.")
    fixes = ["use a shorter --seq-len", *["raise --memory-limit"] * bool(setting.job.memory_limit)]
    fixes += ["use --offload host"] * (space.pins.offload == "optimizer")
    fixes += ["use --offload disk"] * (space.pins.offload != "disk")
    fixes += ["use --lora"] * setting.job.full_tuning
    needs = f"The leanest layout needs {lean.tightest.shortfall}."
    return NoFitError(f"{start} {needs} To fit, {'; or '.join(fixes)}.")


def _offloading(space: Space) -> Iterator[str]:
    """How much host memory or disk would do. The host need not hold weights that fit the device."""
    if space.pins.offload:
        return
    tiers: list[Offload] = ["disk"] if space.setting.cluster.on_cpu else ["host", "disk"]
    for tier in tiers:
        kinds: list[Offload] = ["optimizer", "host"] if tier == "host" else [tier]
        each = (_frugal(replace(space, pins=space.pins.replace(offload=kind))) for kind in kinds)
        if found := min(filter(None, each), key=lambda it: sum(it.host_needs_gib), default=None):
            host, disk = (math.ceil(gib) for gib in found.host_needs_gib)
            needs = [f"{host:,} GiB of host memory"] * (not space.setting.cluster.on_cpu)
            needs += [f"{disk:,} GiB of disk"] * bool(disk)
            yield f"offload to the {tier}, with {' and '.join(needs)} a node"


def _frugal(space: Space) -> Prediction | None:
    """The plan that needs the least of a node, of those that fit the devices."""
    pins = space.pins
    if pins.recompute is None and not space.setting.job.forward_only:
        pins = pins.replace(recompute="full")
    for stash in dict.fromkeys([pins.offload_activations or "none", pins.offload_activations]):
        tried = replace(space, pins=pins.replace(offload_activations=stash))
        if found := offloaded(tried, any_host=True):
            return min(found, key=lambda each: sum(each.host_needs_gib))
    return None


def _in_4_bits(spaces: Sequence[Space]) -> Iterator[str]:
    def packed(space: Space) -> Space:
        return replace(space, setting=space.setting.changed(job=job.replace(quantize="nf4")))

    if (job := spaces[0].setting.job).lora and not job.quantize and _fits(spaces, packed):
        yield "use --quantize nf4"


def _fits(spaces: Sequence[Space], change: Change) -> bool:
    try:
        changed = [change(space) for space in spaces]
        for space in changed:
            check_pins(space)
    except MeshfitError:  # The change contradicts a pin.
        return False
    return any(map(fits, changed))


def _without_pins(spaces: Sequence[Space]) -> Iterator[str]:
    flags = spaces[0].pins.flags

    def dropping(*names: str) -> Change:
        return lambda space: replace(space, pins=space.pins.replace(**dict.fromkeys(names)))

    enough = [name for name in flags if _fits(spaces, dropping(name))]
    yield from (f"drop {flags[name]}" for name in enough)
    if not enough and len(flags) > 1 and _fits(spaces, dropping(*flags)):
        needed = list(flags)
        for name in flags:
            if _fits(spaces, dropping(*(other for other in needed if other != name))):
                needed.remove(name)
        yield f"drop {' and '.join(flags[name] for name in needed)}"


def _shorter(spaces: Sequence[Space]) -> Iterator[str]:
    def fits_at(length: int) -> bool:
        job = spaces[0].setting.job.replace(seq_len=length, lengths=None)
        return _fits(spaces, lambda space: replace(space, setting=space.setting.changed(job=job)))

    longest = spaces[0].setting.job.longest
    step = max(_SHORTEST_USEFUL, 2 ** (longest.bit_length() - 7))
    lengths = [_SHORTEST_USEFUL, *range(step, longest, step)]
    if longest > _SHORTEST_USEFUL and fits_at(_SHORTEST_USEFUL):
        too_long = bisect.bisect_left(lengths, True, lo=1, key=lambda n: not fits_at(n))
        yield f"use --seq-len {lengths[too_long - 1]}"


def _other_counts(space: Space, device: Device) -> Iterator[str]:
    """The fewest in their usual servers, among round numbers. It may be fewer than there are."""
    setting, job = space.setting, space.setting.job
    state_bytes = _LEAST_STATE_BYTES * setting.model.parameters * job.trains_all
    least = state_bytes / (device.memory_gib * GIB)
    counts = sorted(n * 2**k for n in (1, 24, 40, 56) for k in range(MAX_DEVICES.bit_length()))
    tried = [count for count in counts if least <= count <= MAX_DEVICES][:_MOST_COUNTS]
    for batched in (False, True):
        for count in tried:
            batch = ceil_div(job.global_batch, count) * count if batched else job.global_batch
            other = setting.on(parse_shorthand(f"{count}x{device.id}"))
            other = other.changed(job=job.replace(global_batch=min(batch, MAX_GLOBAL_BATCH)))
            if _fits([replace(space, setting=other)], lambda same: same):
                yield (
                    f"use {plural(count, 'such device')}"
                    + f" with --global-batch {batch}" * batched
                )
                return


def _more_devices(space: Space) -> Iterator[str]:
    cluster = space.setting.cluster
    if cluster.device_types[0] in catalogue.devices().values() and len(cluster.device_types) == 1:
        yield from _other_counts(space, cluster.device_types[0])
        return
    alike = len(cluster.groups) == 1
    now = cluster.groups[0].count if alike else 1

    def grown(count: int) -> Space:
        """That many nodes, or of a mixed cluster that many copies."""
        groups = tuple(g.replace(count=g.count * count // now) for g in cluster.groups)
        return replace(space, setting=space.setting.on(cluster.replace(groups=groups)))

    def fits_with(count: int) -> bool:
        return _fits([space], lambda _: grown(count))

    most = min(_MOST_COPIES * now, MAX_DEVICES * now // cluster.size)
    low, high = now, 2 * now
    while high <= most and not fits_with(high):
        low, high = high, 2 * high
    if high <= most:
        enough = bisect.bisect_left(range(high), True, lo=low + 1, key=fits_with)
        yield f"use {plural(grown(enough).setting.cluster.size, 'such device')}"
