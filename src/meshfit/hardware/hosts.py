"""The nodes' host memory and disks, as flags state them."""

from typing import Self

from pydantic import model_validator

from meshfit.hardware.cluster import Cluster, Disk, NodeGroup
from meshfit.values import Gib, Positive, Value


class Hosts(Value):
    """What is None stays as the cluster has it."""

    host_memory: Gib | None = None
    disk: Gib | None = None
    disk_gb_per_s: Positive | None = None

    @model_validator(mode="after")
    def _rates_a_disk(self) -> Self:
        if self.disk_gb_per_s and not self.disk:
            raise ValueError("--disk-gb-per-s needs the disk's size. Add --disk")
        return self

    def of(self, cluster: Cluster) -> Cluster:
        if not (self.host_memory or self.disk):
            return cluster
        return cluster.replace(groups=list(map(self._of_group, cluster.groups)))

    def _of_group(self, group: NodeGroup) -> NodeGroup:
        disk = group.disk
        if self.disk and disk and not self.disk_gb_per_s:
            disk = disk.replace(gib=self.disk)
        elif self.disk:
            disk = Disk(gib=self.disk, gb_per_s=self.disk_gb_per_s)
        return group.replace(host_memory_gib=self.host_memory or group.host_memory_gib, disk=disk)
