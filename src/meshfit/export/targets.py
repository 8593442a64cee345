"""From a plan file and a target's name to the exported file."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from meshfit.errors import MeshfitError, unknown
from meshfit.export import deepspeed, megatron, slurm, torchrun, torchtitan
from meshfit.export.command import Command, meshfit_command
from meshfit.export.exported import Exported
from meshfit.export.serving import deploy, script
from meshfit.export.shell import one_line
from meshfit.files import read_json, write_text
from meshfit.model.architecture import Architecture
from meshfit.outputs import check_outputs
from meshfit.serving.engine import TRTLLM, engine_name
from meshfit.serving.plan_file import load_serving_plan
from meshfit.training.engine import MESHFIT
from meshfit.training.plan import Plan
from meshfit.training.plan_file import load_plan


class _Engine(NamedTuple):
    export: Callable[[Plan, str], Exported]
    command: Callable[[Exported], Command]  # By which a launch script starts what was exported.


_ENGINES = {
    megatron.NAME: _Engine(megatron.export, megatron.command),
    torchtitan.NAME: _Engine(torchtitan.export, torchtitan.command),
    deepspeed.NAME: _Engine(deepspeed.export, deepspeed.command),
}
_LAUNCHERS = {"torchrun": torchrun.export, "slurm": slurm.export}
_KINDS = {"training": (*_ENGINES, *_LAUNCHERS), "serving": tuple(deploy.ENGINES)}
_MODEL = "hf"
TARGETS = (*_KINDS["training"], *_KINDS["serving"], _MODEL)
_ALIASES = {
    "megatronlm": "megatron",
    "megatroncore": "megatron",
    "titan": "torchtitan",
    "sbatch": "slurm",
    "huggingface": _MODEL,
    "safetensors": _MODEL,
}


def is_model(to: str) -> bool:
    """Whether a checkpoint is to be exported, which the runtime does, and not a plan."""
    return _target(to) == _MODEL


def export_file(
    path: Path,
    to: str,
    output: Path | None = None,
    data: str | None = None,
    out: str | None = None,
    host: str | None = None,
    port: int | None = None,
    force: bool = False,
) -> Exported:
    target = _target(to)
    if output is not None and output.resolve() == path.resolve():
        raise MeshfitError(f"-o {output} would replace the plan. Choose another path.")
    check_outputs({}, {"-o": output}, force)
    _check_kind(path, target)
    if target in deploy.ENGINES:
        _refuse_paths(target, data, out)
        plan = load_serving_plan(path)
        deployment = deploy.deploy(plan, target, str(path), host, port)
        exported = script.export(plan, target, deployment)
    elif host is not None or port is not None:
        raise MeshfitError(
            f"--host and --port are for serving plans, not --to {target}. Drop them."
        )
    else:
        exported = export_plan(load_plan(path), target, str(path), data, out)
    if output is not None:
        write_text(output, exported.content)
    return exported


def export_plan(
    plan: Plan, target: str, source: str, data: str | None = None, out: str | None = None
) -> Exported:
    """`source` is the plan's file, which messages and scripts name."""
    if target in _LAUNCHERS:
        exported = _LAUNCHERS[target](plan, _training_command(plan, source, data, out))
        if plan.engine == MESHFIT:
            return exported
    else:
        _refuse_paths(target, data, out)
        exported = _ENGINES[target].export(plan, source)
    return exported._replace(notes=(*exported.notes, *_weights_to_load(plan.model)))


def _weights_to_load(model: Architecture) -> Iterator[str]:
    """Other training engines get only the dimensions, so their user must load the right weights."""
    if model.revision:
        yield f"Load the weights and the tokenizer of {one_line(model.source)}, that revision."
    if model.adapter:
        yield (
            f"{one_line(model.name)} is an adapter, and this describes its base. To start from the "
            "adapter, merge it with `meshfit export --to hf --merge`, and load the result."
        )


def _training_command(plan: Plan, source: str, data: str | None, out: str | None) -> Command:
    if plan.engine == MESHFIT:
        return meshfit_command(plan, source, data, out)
    if plan.engine not in _ENGINES:
        raise MeshfitError(
            f"{source} is a plan for {one_line(plan.engine)}, which meshfit cannot launch. Plan "
            f"again with --engine {', '.join(_ENGINES)} or {MESHFIT}."
        )
    if data is not None or out is not None:
        raise MeshfitError(
            f"--data and --out are for meshfit's own plans, and {source} is for {plan.engine}. "
            "Drop them, and give that engine's own arguments to the script."
        )
    engine = _ENGINES[plan.engine]
    return engine.command(engine.export(plan, source))


def _refuse_paths(target: str, data: str | None, out: str | None) -> None:
    if data is not None or out is not None:
        raise MeshfitError(
            f"--data and --out are for --to torchrun and --to slurm, not {target}. Drop them; "
            "-o names the exported file."
        )


def _check_kind(path: Path, target: str) -> None:
    found = read_json(path).get("kind")
    for kind, targets in _KINDS.items():
        if found == kind and target not in targets:
            raise MeshfitError(
                f"{path} is a {kind} plan, which {target} does not run. Choose --to among "
                f"{', '.join(targets)}."
            )


def _target(name: str) -> str:
    plain = "".join(filter(str.isalnum, name.lower()))
    target = engine_name(name) or _ALIASES.get(plain, plain)
    if target == TRTLLM:
        raise MeshfitError(
            f"--to {name}: meshfit writes no command for TensorRT-LLM, as it cannot check one "
            f"against that engine's parser. Choose among {', '.join(deploy.ENGINES)}."
        )
    if target not in TARGETS:
        raise unknown("--to", name, "target", TARGETS)
    return target
