"""From a plan file and a target's name to the exported file."""

from pathlib import Path

from meshfit.errors import MeshfitError, did_you_mean, nearest
from meshfit.export import deepspeed, megatron, slurm, torchrun, torchtitan
from meshfit.export.command import training_command
from meshfit.export.exported import Exported
from meshfit.files import write_text
from meshfit.training.plan import Plan
from meshfit.training.plan_file import load_plan

_ENGINES = {
    "megatron": megatron.export,
    "torchtitan": torchtitan.export,
    "deepspeed": deepspeed.export,
}
_LAUNCHERS = {"torchrun": torchrun.export, "slurm": slurm.export}
_TARGETS = (*_ENGINES, *_LAUNCHERS)
_ALIASES = {
    "megatronlm": "megatron",
    "megatroncore": "megatron",
    "titan": "torchtitan",
    "sbatch": "slurm",
}


def export_file(
    path: Path, to: str, output: Path | None = None, data: str | None = None, out: str | None = None
) -> Exported:
    target = _target(to)
    if output is not None and output.resolve() == path.resolve():
        raise MeshfitError(f"-o {output} would replace the plan. Choose another path.")
    exported = export_plan(load_plan(path), target, str(path), data, out)
    if output is not None:
        write_text(output, exported.content)
    return exported


def export_plan(
    plan: Plan, target: str, source: str, data: str | None = None, out: str | None = None
) -> Exported:
    """`source` is the plan's file, which messages and scripts name."""
    if target in _LAUNCHERS:
        return _LAUNCHERS[target](plan, training_command(plan, source, data, out))
    if data is not None or out is not None:
        raise MeshfitError(
            f"--data and --out are for --to torchrun and --to slurm, not {target}. Drop them; "
            "-o names the exported file."
        )
    return _ENGINES[target](plan, source)


def _target(name: str) -> str:
    plain = "".join(filter(str.isalnum, name.lower()))
    if (target := _ALIASES.get(plain, plain)) not in _TARGETS:
        raise MeshfitError(
            f"--to {name}: unknown target.{did_you_mean(nearest(name, _TARGETS)[:1])} "
            f"Choose among {', '.join(_TARGETS)}."
        )
    return target
