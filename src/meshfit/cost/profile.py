"""A software profile: how well one engine uses one kind of device."""

from functools import cache

from meshfit.files import read_packaged
from meshfit.hardware.device import Device
from meshfit.values import NonNegative, Positive, Share, Value, without_format

FORMAT = 1


class Profile(Value):
    """The data files in `profiles/` say what each constant is and where it comes from."""

    note: str | None = None
    best_matmul_share: Share
    matmul_efficiency: Share
    attention_efficiency: Share
    memory_efficiency: Share
    cached_traffic_share: Share
    launch_s: NonNegative
    operator_launches: Positive
    host_runs_ahead: bool
    overlap: Share
    fast_link_efficiency: Share
    node_link_efficiency: Share
    rdma_efficiency: Share
    tcp_efficiency: Share
    fast_link_latency_s: NonNegative
    node_link_latency_s: NonNegative
    rdma_latency_s: NonNegative
    tcp_latency_s: NonNegative
    usable_memory_share: Share
    context_gib: NonNegative
    allocator_slack: Share
    loss_chunk_mib: Positive
    step_error: Share


def profile_for(device: Device) -> Profile:
    return _packaged(f"meshfit-{device.kind}.toml")


@cache
def _packaged(name: str) -> Profile:
    content = read_packaged("meshfit.cost", f"profiles/{name}")
    return Profile.parse(without_format(content, FORMAT, name), name)
