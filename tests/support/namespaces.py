"""The parts of a made-up machine: a network namespace, a host name and a share of a core."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

CARD = "cable0"
_BECOME = 'echo "$1" > /proc/sys/kernel/hostname && mount --bind "$2" /etc/hosts && shift 2'
_CGROUPS = Path("/sys/fs/cgroup")
_PERIOD_US = 10_000


class Unavailable(Exception):
    """This machine cannot make them. Tests skip."""


class Quota(NamedTuple):
    folder: Path

    def set(self, cores):
        """None lifts the limit."""
        limit = round(cores * _PERIOD_US) if cores else None
        if (unified := self.folder / "cpu.max").exists():
            unified.write_text(f"{limit or 'max'} {_PERIOD_US}")
        else:
            (self.folder / "cpu.cfs_period_us").write_text(str(_PERIOD_US))
            (self.folder / "cpu.cfs_quota_us").write_text(str(limit or -1))

    def command(self, *argv):
        # 0 means the writer. torchrun would turn $$ into $.
        return ["sh", "-c", 'echo 0 > "$0" && exec "$@"', self.folder / "cgroup.procs", *argv]


class Machine(NamedTuple):
    name: str
    address: str
    namespace: str
    hosts_file: Path
    hosts: dict
    quota: Quota | None = None
    core: int | None = None

    def command(self, *argv):
        """What runs `argv` there."""
        return self.entered(*self.limited(*argv))

    def entered(self, *argv):
        """With its network and name, which lasts only as long as the process, at full speed."""
        # `ip netns exec` would mount a new /sys, without the cgroups.
        enter = ["nsenter", f"--net=/run/netns/{self.namespace}", "unshare", "--uts", "--mount"]
        become = ["sh", "-c", f'{_BECOME} && exec "$@"', "sh", self.name, self.hosts_file]
        return list(map(str, [*enter, *become, *argv]))

    def limited(self, *argv):
        """With its core and its quota, which all its processes share."""
        pinned = argv if self.core is None else ["taskset", "--cpu-list", self.core, *argv]
        return list(map(str, self.quota.command(*pinned) if self.quota else pinned))

    def resolve_own_name_to(self, address):
        """None leaves the name out."""
        known = self.hosts | {self.name: address, "localhost": "127.0.0.1"}
        self.hosts_file.write_text("".join(f"{at} {name}\n" for name, at in known.items() if at))

    def unplug(self):
        run("ip", "-n", self.namespace, "link", "set", CARD, "down")

    def plug(self):
        run("ip", "-n", self.namespace, "link", "set", CARD, "up")


def run(*argv):
    done = subprocess.run(
        list(map(str, argv)), check=True, capture_output=True, text=True, timeout=30
    )
    return done.stdout


@contextlib.contextmanager
def namespace(name):
    """Its cards go with it, and so do the processes that were started in it."""
    run("ip", "netns", "add", name)
    try:
        run("ip", "-n", name, "link", "set", "lo", "up")
        yield name
    finally:
        _end(lambda: run("ip", "netns", "pids", name))
        run("ip", "netns", "delete", name)


@contextlib.contextmanager
def quota(name, cores):
    root = _CGROUPS / "cpu" if (_CGROUPS / "cpu/cpu.cfs_quota_us").exists() else _CGROUPS
    controllers = root / "cgroup.subtree_control"
    if root == _CGROUPS and not (controllers.exists() and "cpu" in controllers.read_text().split()):
        raise Unavailable("CPU quotas need the cpu controller of cgroups")
    folder = root / name
    folder.mkdir()
    try:
        Quota(folder).set(cores)
        yield Quota(folder)
    finally:
        _end((folder / "cgroup.procs").read_text)
        folder.rmdir()


def _end(list_processes):
    deadline = time.monotonic() + 10
    while (left := list_processes().split()) and time.monotonic() < deadline:
        for process in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(process), signal.SIGKILL)
        time.sleep(0.05)
