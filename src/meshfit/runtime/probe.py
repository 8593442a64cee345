"""Times matmuls, memory and collectives on the ranks that will train, all of them at once."""

import socket
import statistics
import time
from collections import deque
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from meshfit.cost.profile import shipped_profile
from meshfit.hardware import local
from meshfit.hardware.cluster import Cluster, Link
from meshfit.hardware.description import build_cluster
from meshfit.hardware.detect import allowed_cpus, detect_machine
from meshfit.hardware.device import Device, Timing
from meshfit.runtime import process
from meshfit.runtime.adamw import AdamState, adamw_step
from meshfit.runtime.launch import Emit, launch
from meshfit.runtime.parallel.group import Group
from meshfit.runtime.world import World
from meshfit.training.price.state_time import ADD_PASSES
from meshfit.units import GB, MIB, TFLOP

_VERSION = f"1 torch {torch.__version__}"
# Tests take turns, so that a passing disturbance spoils one sample of each and not all of one.
_ROUNDS = 5
_LAUNCHES = 500
_THIN_ROWS = 16
# Values between the update's buffers. A power of two apart, they would evict each other from the
# caches and run a third slower than a model's do.
_STAGGER = 1040
# A weight's side, a thick matmul's rows, and the buffers' bytes: more than any cache holds.
_CPU_SIZES, _ACCELERATOR_SIZES = (1024, 256, 512 * MIB), (4096, 4096, 1024 * MIB)


def local_prober() -> local.Prober:
    return local.Prober(_VERSION, process.accelerators(), partial(launch, _time_rank, emit=print))


def untimed_prober() -> local.Prober:
    """With made-up rates, for where the devices matter and their speed does not."""
    rates = {"matmul_gb_per_s": 10, "memory_gb_per_s": 10, "launch_s": 2e-6}
    timing = Timing(fp32_matmul_tflops=0.05, bf16_matmul_tflops=0.05, **rates)
    link = Link(kind="loopback", gb_per_s=2, latency_s=1e-4, measured=True)

    def timings(ranks: int, threads: int) -> local.Timings:
        return local.Timings(ranks=(timing,) * ranks, link=link if ranks > 1 else None)

    return local.Prober("untimed", process.accelerators(), timings)


def local_threads(ranks: int) -> int:
    return local.threads_per_rank(detect_machine(()).cores, ranks)


def _time_rank(world: World, _: Emit) -> local.Timings:
    return time_world(world)


def time_world(world: World) -> local.Timings:
    on_cpu = world.device.type == "cpu"
    side, rows, total_bytes = _CPU_SIZES if on_cpu else _ACCELERATOR_SIZES
    # CPU ranks share one cache and one memory, so each takes a part.
    count = total_bytes // (min(world.size, 4) if on_cpu else 1) // (4 * 4 * side**2)
    size = 4 * count * side**2  # Bytes, in each of the update's four buffers.
    block = torch.full((4 * (size // 4 + _STAGGER),), 1e-3, device=world.device)
    state = AdamState(*block.view(4, -1)[:, :-_STAGGER])
    weights = block[: 2 * count * side**2].view(-1, side, side)
    thick_count = min(len(weights), 2 * torch.get_num_threads() + 2)
    tiny = torch.zeros(4, device=world.device)
    tests: dict[str, Callable[[], object]] = {
        "thick": _matmuls(weights[:thick_count], rows),
        "thin": _matmuls(weights, _THIN_ROWS),
        "update": partial(_update, state),
        "launch": lambda: [tiny + tiny for _ in range(_LAUNCHES)],
    }
    if world.size > 1:
        large = state.gradient[: len(state.gradient) // world.size * world.size]
        small = torch.zeros(world.size, device=world.device)
        tests |= {"large": _exchanges(world, large), "small": _exchanges(world, small)}
    took_s = _median_times(world, tests)

    # Two equations, for two unknowns: time = arithmetic / rate + the weight's bytes / bandwidth.
    byte_s = took_s["update"] / (shipped_profile("cpu").shared["update_passes"] * size)
    thick_s, thin_s = took_s["thick"] / (3 * thick_count), took_s["thin"] / (3 * len(weights))
    row_s = max(thick_s - thin_s, thick_s / 4) / (rows - _THIN_ROWS)
    weight_s = max(thin_s - _THIN_ROWS * row_s, 4 * side**2 * byte_s)
    timing = Timing(
        fp32_matmul_tflops=2 * side**2 / row_s / TFLOP,
        bf16_matmul_tflops=_bf16_tflops(world, side),
        matmul_gb_per_s=4 * side**2 / weight_s / GB,
        memory_gb_per_s=1 / byte_s / GB,
        launch_s=took_s["launch"] / _LAUNCHES,
    )
    link = None
    if world.size > 1:
        sent = size * (world.size - 1) / world.size  # In each of the two collectives.
        # A reduction on gloo also adds what it receives, which the cost model counts apart.
        adding_s = ADD_PASSES * sent * byte_s if on_cpu else 0
        link = Link(
            kind="loopback" if on_cpu else "the devices' link",
            gb_per_s=2 * sent / max(took_s["large"] - adding_s, took_s["large"] / 2) / GB,
            latency_s=took_s["small"] / (2 * (world.size - 1)),
            measured=True,
        )
    timings, links = zip(*world.collect((timing, link)), strict=True)
    return local.Timings(ranks=timings, link=links[0])


def _matmuls(weights: torch.Tensor, rows: int) -> Callable[[], None]:
    """The three products of a linear layer, for each of `weights`, which is [count, side, side].

    As in a model, a weight has left the cache by the time that it is used again, and several
    gradients exist at once.
    """
    inputs = torch.randn(rows, weights.shape[-1], device=weights.device, dtype=weights.dtype)

    def run() -> None:
        for weight in weights:
            inputs @ weight.T
        gradients: deque[torch.Tensor] = deque(maxlen=4)
        for weight in weights:
            gradients.append(inputs.T @ (inputs @ weight))

    return run


def _update(state: AdamState) -> None:
    """The memory's rate is timed on the work that it bounds: a step's update."""
    state.gradient.dot(state.gradient)
    adamw_step([state], step=1, lr=1e-6, weight_decay=0.0, shrink=2.0)
    state.gradient.zero_()


def _exchanges(world: World, buffer: torch.Tensor) -> Callable[[], None]:
    group = Group.of_world(world.device)
    edges = [len(buffer) * rank // world.size for rank in range(world.size + 1)]

    def run() -> None:
        group.reduce_scatter(buffer, edges)()
        group.gather(buffer, edges)()

    return run


def _bf16_tflops(world: World, side: int) -> float | None:
    """None on a GPU that would emulate it. A CPU may be very slow at it, so it starts small."""
    if world.device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return None
    size = 128
    while True:
        weights = torch.randn(1, size, size, device=world.device, dtype=torch.bfloat16)
        test = _matmuls(weights, size)
        took_s = min(_time(world, test) for _ in range(3))
        if size >= side or took_s > 0.01:
            return 6 * size**3 / took_s / TFLOP
        size *= 2


def _median_times(world: World, tests: dict[str, Callable[[], object]]) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in tests}
    for _ in range(1 + _ROUNDS):
        for name, test in tests.items():
            dist.all_reduce(torch.zeros(1))  # All ranks start each test together.
            samples[name].append(_time(world, test))
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def _time(world: World, test: Callable[[], object]) -> float:
    process.synchronize(world.device)
    start = time.perf_counter()
    test()
    process.synchronize(world.device)
    return time.perf_counter() - start


def world_cluster(world: World) -> Cluster:
    """The ranks that torchrun started, each agent a node. Sets this rank's share of threads."""
    machine = detect_machine(process.accelerators())
    # Several agents may share one machine, and then its cores and memory.
    hosts = world.collect((socket.gethostname(), sorted(allowed_cpus())))
    neighbours = hosts.count(hosts[world.rank])
    threads = local.threads_per_rank(machine.cores, neighbours)
    torch.set_num_threads(threads)
    own = local.rank_devices(machine, max(neighbours, world.local_rank + 1), threads)
    nodes, machines, untimed = zip(
        *world.collect((world.node, machine, own[world.local_rank])), strict=True
    )

    path = local.timings_path(f"{_VERSION} {nodes} {hosts}", machines, world.size, threads)
    timings = world.on_first(lambda: local.read_timings(path))
    if timings is None:
        timings = measured = time_world(world)
        world.on_first(lambda: local.keep_timings(path, measured))
    devices = local.with_timings(_told_apart(untimed), timings.ranks)

    specs = []
    for node in dict.fromkeys(nodes):
        members = [device for device, home in zip(devices, nodes, strict=True) if home == node]
        spec = local.node_spec(machines[nodes.index(node)], members, timings.link)
        if timings.link and len(set(nodes)) > 1:
            gbps = timings.link.gb_per_s * 8
            spec = spec.replace(network_kind="ethernet", network_gbps=gbps, network_measured=True)
        specs.append(spec)
    return build_cluster("the ranks of torchrun", specs, {device.id: device for device in devices})


def _told_apart(devices: tuple[Device, ...]) -> list[Device]:
    """Unlike CPUs all have the id `cpu`, so each further kind gets a number."""
    kinds = list(dict.fromkeys(devices))
    return [
        d.replace(id=f"{d.id}-{kinds.index(d)}") if d.kind == "cpu" and d != kinds[0] else d
        for d in devices
    ]
