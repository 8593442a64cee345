"""Two machines on this one: network namespaces with their own host names, joined by a cable."""

import contextlib
import os
import secrets
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

_HOSTS = {"alpha": "10.77.0.1", "beta": "10.77.0.2"}
_CARD = "cable0"
_BECOME = 'echo "$1" > /proc/sys/kernel/hostname && mount --bind "$2" /etc/hosts && shift 2'


class Machine(NamedTuple):
    name: str
    address: str
    namespace: str
    hosts_file: Path

    def command(self, *argv):
        """What runs `argv` there. The name and the mount last only as long as the process."""
        enter = ["ip", "netns", "exec", self.namespace, "unshare", "--uts", "--mount"]
        become = ["sh", "-c", f'{_BECOME} && exec "$@"', "sh", self.name, self.hosts_file]
        return list(map(str, [*enter, *become, *argv]))

    def resolve_own_name_to(self, address):
        """None leaves the name out."""
        known = _HOSTS | {self.name: address, "localhost": "127.0.0.1"}
        self.hosts_file.write_text("".join(f"{at} {name}\n" for name, at in known.items() if at))

    def unplug(self):
        _ip("-n", self.namespace, "link", "set", _CARD, "down")


def _run(argv):
    subprocess.run(argv, check=True, capture_output=True, text=True, timeout=30)


def _ip(*arguments):
    _run(["ip", *arguments])


@contextlib.contextmanager
def two_machines(folder):
    """Skips the test where they cannot be made. No route leads out of them."""
    if os.geteuid() != 0:
        pytest.skip("network namespaces need root")
    if missing := [tool for tool in ("ip", "unshare", "mount") if not shutil.which(tool)]:
        pytest.skip(f"network namespaces need {' and '.join(missing)}")
    tag = secrets.token_hex(4)
    machines = [
        Machine(name, address, f"meshfit-{tag}-{name}", folder / f"hosts-{name}")
        for name, address in _HOSTS.items()
    ]
    with contextlib.ExitStack() as stack:
        try:
            for machine in machines:
                _ip("netns", "add", machine.namespace)
                stack.callback(_ip, "netns", "delete", machine.namespace)
            near, far = (["name", _CARD, "netns", machine.namespace] for machine in machines)
            _ip("link", "add", *near, "type", "veth", "peer", *far)
            for machine in machines:
                _ip("-n", machine.namespace, "addr", "add", f"{machine.address}/24", "dev", _CARD)
                for card in ("lo", _CARD):
                    _ip("-n", machine.namespace, "link", "set", card, "up")
                machine.resolve_own_name_to("127.0.1.1")  # As Debian does.
                _run(machine.command("true"))
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made: {error.stderr.strip()}")
        yield machines
