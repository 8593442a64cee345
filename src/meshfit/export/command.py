"""What torchrun starts on each node, for the plan's own engine."""

from typing import NamedTuple

from meshfit.errors import MeshfitError
from meshfit.export import deepspeed, megatron, torchtitan
from meshfit.export.exported import Exported
from meshfit.export.shell import one_line, operand, quote
from meshfit.training import features
from meshfit.training.engine import MESHFIT
from meshfit.training.plan import Plan

SAVING_S = 600  # For the step in progress and a checkpoint, after SIGTERM.
_END = "END_OF_CONFIGURATION"


class Command(NamedTuple):
    """Bash source. The script's own arguments are "$@" in it."""

    setup: tuple[str, ...]
    words: str  # After torchrun's own flags.
    notes: tuple[str, ...]
    checked_against: tuple[str, ...] = ()
    recovers: bool = False  # It saves at SIGTERM, and resumes when it is started again.


def training_command(plan: Plan, source: str, data: str | None, out: str | None) -> Command:
    if plan.engine == MESHFIT:
        return _meshfit(plan, source, data, out)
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
    return _ENGINES[plan.engine](plan, source)


def _meshfit(plan: Plan, source: str, data: str | None, out: str | None) -> Command:
    features.check_runs(plan, features.RUNTIME, source)
    words = ["-m meshfit train", quote(operand(plan.model.name)), "--plan", quote(operand(source))]
    missing = []
    for flag, value in (("--data", data), ("--out", out)):
        if value is None:
            missing.append(flag)
        elif not value:
            raise MeshfitError(f"{flag} is empty. Give it a value, or drop it.")
        else:
            words += [flag, quote(operand(value))]
    notes = [
        "The script's arguments go to `meshfit train`."
        + (f" It needs {' and '.join(missing)}." if missing else ""),
        "Relative paths are read from the folder where the script starts. All the nodes must "
        "see the same files there.",
    ]
    setup = (f"export TORCH_ELASTIC_SHUTDOWN_TIMEOUT={SAVING_S}",)
    return Command(setup, " ".join([*words, '"$@"']), tuple(notes), recovers=True)


def _megatron(plan: Plan, source: str) -> Command:
    exported = megatron.export(plan, source)
    note = (
        "Start the script in Megatron-LM's folder, or set MEGATRON_SCRIPT to its pretrain_gpt.py. "
        "The script's arguments go to Megatron."
    )
    words = f'-- "${{MEGATRON_SCRIPT:-pretrain_gpt.py}}" "${{{megatron.ARRAY}[@]}}" "$@"'
    setup = tuple(exported.content.splitlines()[1:])
    return Command(setup, words, (*exported.notes, note), (exported.checked_against,))


def _written(exported: Exported, name: str) -> tuple[str, ...]:
    """Each node writes its own copy. The quoted delimiter keeps bash from expanding any of it."""
    return ("folder=$(mktemp -d)", f"cat > \"$folder/{name}\" <<'{_END}'\n{exported.content}{_END}")


def _torchtitan(plan: Plan, source: str) -> Command:
    exported = torchtitan.export(plan, source)
    setup = (
        *_written(exported, f"{torchtitan.MODULE}.py"),
        'export PYTHONPATH="$folder${PYTHONPATH:+:$PYTHONPATH}"',
    )
    words = f'-m torchtitan.train --module {torchtitan.MODULE} --config {torchtitan.FUNCTION} "$@"'
    note = "The recipe is inside the script, whose arguments go to torchtitan.train."
    return Command(setup, words, (*exported.notes, note), (exported.checked_against,))


def _deepspeed(plan: Plan, source: str) -> Command:
    exported = deepspeed.export(plan, source)
    setup = (
        ': "${1:?Give the training script, and then its arguments.}"',
        *_written(exported, "deepspeed.json"),
    )
    note = (
        "Give the launch script your training script and its arguments. It adds "
        "--deepspeed_config with the config's path."
    )
    words = '-- "$@" --deepspeed_config "$folder/deepspeed.json"'
    return Command(setup, words, (*exported.notes, note), (exported.checked_against,))


_ENGINES = {megatron.NAME: _megatron, torchtitan.NAME: _torchtitan, deepspeed.NAME: _deepspeed}
