"""A script for sbatch that starts torchrun on every node."""

import re

from meshfit.export import torchrun
from meshfit.export.command import SAVING_S, Command
from meshfit.export.exported import Exported
from meshfit.export.shell import SHEBANG, STRICT
from meshfit.export.uniform import heading
from meshfit.hardware.cluster import Cluster
from meshfit.training.plan import Plan

_MAX_NAME_CHARS = 48
_SRUN = 'srun {}--ntasks-per-node=1 --kill-on-bad-exit=1 --export=ALL bash -c "$task" bash {} "$@"'


def export(plan: Plan, command: Command) -> Exported:
    cluster = plan.cluster
    mixed = len(cluster.groups) > 1
    nodes = "SLURM_JOB_NODELIST_HET_GROUP_0" if mixed else "SLURM_JOB_NODELIST"
    lines = [
        SHEBANG,
        f"#SBATCH --job-name={_job_name(plan)}",
        *_resources(cluster, [f"--signal=TERM@{SAVING_S}"] * command.recovers),
        heading(plan),
        STRICT,
        "",
        "# Runs once on each node. The first argument is the number of its group's first node.",
        "start_node() {",
        STRICT,
        "export NODE_RANK=$(($1 + SLURM_NODEID))",
        "shift",
        *torchrun.node_lines(cluster, command),
        "}",
        "",
        f'hosts=$(scontrol show hostnames "${nodes}")',
        "export MASTER_ADDR=${MASTER_ADDR:-${hosts%%$'\\n'*}}",
        'task="$(declare -f start_node)"\'; start_node "$@"\'',
        *(_steps(cluster) if mixed else [_SRUN.format("", 0)]),
        "",
    ]
    notes = [*command.notes, "Give sbatch your site's --partition, --account and --time."]
    if mixed:
        notes.append(
            "Each group of nodes is one part of a heterogeneous job. Add the --partition or "
            "--constraint that picks its devices under each part's #SBATCH lines."
        )
    return Exported("slurm", "\n".join(lines), torchrun.checked_against(command), tuple(notes))


def _job_name(plan: Plan) -> str:
    """sbatch has quoting rules of its own, so the name keeps only what needs none."""
    name = plan.model.name.rstrip("/").rpartition("/")[2]
    return "-".join(["meshfit", *re.findall(r"[A-Za-z0-9._]+", name)])[:_MAX_NAME_CHARS]


def _resources(cluster: Cluster, more: list[str]) -> list[str]:
    flags: list[str] = []
    for group in cluster.groups:
        flags += ["hetjob"] if flags else []
        flags += [f"--nodes={group.count}", "--ntasks-per-node=1"]
        flags += [] if cluster.on_cpu else [f"--gpus-per-node={len(group.devices)}"]
        flags += ["--exclusive", "--mem=0", *more]
    return [f"#SBATCH {flag}" for flag in flags]


def _steps(cluster: Cluster) -> list[str]:
    """One step a group. One that fails ends the script, and Slurm then ends the others."""
    lines, first = ["trap 'exit 1' USR1"], 0
    for index, group in enumerate(cluster.groups):
        lines.append(_SRUN.format(f"--het-group={index} ", first) + " || kill -USR1 $$ &")
        first += group.count
    return [*lines, "wait"]
