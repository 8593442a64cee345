"""Clusters in one word: `64xh100-sxm`, `16xa100+16xh100` or `4xp5.48xlarge`."""

from meshfit.hardware import catalogue
from meshfit.hardware.cluster import Cluster
from meshfit.hardware.description import NodeSpec, build_cluster, split_count
from meshfit.hardware.device import Device


def parse_shorthand(text: str, network_gbps: float | None = None) -> Cluster:
    specs: list[NodeSpec] = []
    notes: list[str] = []
    for count, name in map(split_count, text.split("+")):
        if instance := catalogue.match_instance(name):
            specs.append(NodeSpec(count=count, instance=instance.id))
            continue
        device = catalogue.find_device(name)
        if name.lower() != device.id:
            notes.append(f"{name} means {device.id}.")
        specs += _usual_servers(device, count, notes)
    specs = [spec.replace(network_gbps=network_gbps) for spec in specs]
    return build_cluster(text, specs, notes=notes)


def _usual_servers(device: Device, count: int, notes: list[str]) -> list[NodeSpec]:
    full, rest = divmod(count, device.per_node)
    if count > 1:
        notes.append(f"{device.id} comes up to {device.per_node} to a node.")
    device_usd = None
    offer = catalogue.cheapest_offer(device.id, min(count, device.per_node))
    if offer and offer.usd_per_hour:
        device_usd = offer.usd_per_hour / offer.devices
        notes.append(
            f"One {device.id} costs ${device_usd:.2f} an hour, as in {offer.cloud}'s {offer.id} "
            f"on {offer.price_date}."
        )
    return [
        NodeSpec(
            count=nodes,
            devices=(f"{size}x{device.id}",),
            usd_per_hour=device_usd and device_usd * size,
        )
        for nodes, size in ((full, device.per_node), (1, rest))
        if nodes and size
    ]
