"""What changes when a run starts again: whether it restarted itself, and which devices are slow."""

import contextlib
import os
import socket
from collections.abc import Sequence

import psutil

from meshfit.diagnosis.corrections import diagnosed_ranks, with_slow_devices
from meshfit.diagnosis.run import diagnose_run
from meshfit.errors import MeshfitError
from meshfit.files import read_lines, write_text
from meshfit.hardware.cluster import Cluster
from meshfit.runtime.folder.run_folder import RunFolder
from meshfit.runtime.run import Emit, Note
from meshfit.units import some


def own_agent() -> str:
    """Names the torchrun that started this rank. Empty under any other launcher."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return ""
    agent = psutil.Process(os.getppid())
    # Since the boot, which setting the clock does not change.
    return f"{socket.gethostname()} {agent.pid} {agent.create_time() - psutil.boot_time():.0f}"


def is_restart(folder: RunFolder, agents: Sequence[str]) -> bool:
    """Whether one of them has trained here before.

    torchrun's own count of restarts takes in those after a refusal, and not those for a new node.
    """
    earlier = {line.decode(errors="replace") for line in read_lines(folder.agents)}
    return any(agent in earlier for agent in agents if agent)


def record_agents(folder: RunFolder, agents: Sequence[str]) -> None:
    write_text(folder.agents, "".join(f"{agent}\n" for agent in dict.fromkeys(agents)))


def allowing_for_slow_devices(
    clusters: Sequence[Cluster], folder: RunFolder, emit: Emit
) -> list[Cluster]:
    """Those that stayed slow in the run's last steps get their measured speed."""
    corrected = None
    with contextlib.suppress(MeshfitError):  # Damaged timings must not stop a run.
        corrected = diagnose_run(folder.path).cluster
    slowed = [with_slow_devices(each, corrected) if corrected else each for each in clusters]
    for cluster in (new for new, old in zip(slowed, clusters, strict=True) if new != old):
        emit(
            Note(
                f"Planning with the speed at which rank {some(diagnosed_ranks(cluster))} last ran. "
                f"Remove {folder.timings} if that has been mended."
            )
        )
    return slowed
