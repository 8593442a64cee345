"""The devices and cloud instances that meshfit knows, under forgiving names."""

import re
from collections.abc import Mapping
from functools import cache

from meshfit.errors import MeshfitError, did_you_mean, nearest
from meshfit.files import read_packaged
from meshfit.hardware.cluster import NetworkKind
from meshfit.hardware.device import Device
from meshfit.values import Count, Positive, Value

_BRAND_WORDS = re.compile(r"nvidia|geforce|tesla|amd|instinct|apple|intel|rtx|[^a-z0-9]")


class Instance(Value):
    id: str
    cloud: str
    device: str
    devices: Count
    host_memory_gib: Positive
    network_kind: NetworkKind | None = None
    network_gbps: Positive | None = None
    usd_per_hour: Positive | None = None
    price_region: str | None = None
    price_date: str | None = None
    source: str


@cache
def devices() -> Mapping[str, Device]:
    entries = read_packaged("meshfit.hardware", "devices.toml")
    return {name: Device(id=name, **keys) for name, keys in entries.items()}


@cache
def instances() -> Mapping[str, Instance]:
    entries = read_packaged("meshfit.hardware", "instances.toml")
    return {name: Instance(id=name, **keys) for name, keys in entries.items()}


def _key(name: str) -> str:
    """`NVIDIA GeForce RTX 4090`, `rtx-4090` and `4090` all give `4090`."""
    return _BRAND_WORDS.sub("", name.lower())


@cache
def _devices_by_key() -> Mapping[str, Device]:
    return {
        _key(name): device
        for device in devices().values()
        for name in (device.reported_name or device.id, *device.aliases, device.id)
    }


def match_device(name: str) -> Device | None:
    return _devices_by_key().get(_key(name))


def match_instance(name: str) -> Instance | None:
    return next((found for key, found in instances().items() if key.lower() == name.lower()), None)


def find_device(name: str, own: Mapping[str, Device] | None = None) -> Device:
    """The user's own device of that name, or else the catalogue's."""
    own = own or {}
    if found := own.get(name) or match_device(name):
        return found
    ids = {key: device.id for key, device in _devices_by_key().items()}
    ids |= {_key(other): other for other in (*own, *instances())}
    similar = list(dict.fromkeys(ids[key] for key in nearest(_key(name), ids)))
    raise MeshfitError(
        f"Unknown device {name!r}.{did_you_mean(similar)} `meshfit hardware --catalogue` lists "
        "the known ones; describe another under [devices.NAME] in a cluster file."
    )


def find_instance(name: str) -> Instance:
    if found := match_instance(name):
        return found
    raise MeshfitError(
        f"Unknown instance {name!r}.{did_you_mean(nearest(name, instances()))} "
        "`meshfit hardware --catalogue` lists the known ones."
    )


def cheapest_offer(device_id: str, per_node: int) -> Instance | None:
    """The lowest price a device, among instances at least as large as the node if there are any."""
    offers = [i for i in instances().values() if i.device == device_id and i.usd_per_hour]
    return min(
        offers,
        key=lambda offer: (offer.devices < per_node, (offer.usd_per_hour or 0) / offer.devices),
        default=None,
    )
