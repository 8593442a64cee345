"""What torchrun starts on each node, for the plan's own engine."""

from typing import NamedTuple

from meshfit.errors import MeshfitError
from meshfit.export.exported import Exported
from meshfit.export.shell import operand, quote
from meshfit.training import features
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


def meshfit_command(plan: Plan, source: str, data: str | None, out: str | None) -> Command:
    features.check_runs(plan, features.RUNTIME, source)
    words = ["-m meshfit train", quote(operand(plan.model.name)), "--plan", quote(operand(source))]
    words += ["--revision", quote(plan.model.revision)] if plan.model.revision else []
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


def writing(exported: Exported, name: str) -> tuple[str, ...]:
    """Lines by which each node writes its own copy, as `$folder/name`.

    The quoted delimiter keeps bash from expanding any of it.
    """
    return ("folder=$(mktemp -d)", f"cat > \"$folder/{name}\" <<'{_END}'\n{exported.content}{_END}")
