"""Checks that an adapter meets the weights on which it was trained."""

from collections.abc import Sequence
from pathlib import Path

from meshfit.errors import MeshfitError
from meshfit.files import read_json
from meshfit.model.adapter import ADAPTER_CONFIG
from meshfit.runtime.huggingface.weight_files import fingerprint
from meshfit.values import Value

# It lies beside the adapters that meshfit writes. peft warns of any further key in their config.
BASE_WEIGHTS = "base_weights.json"


class _Record(Value):
    fingerprint: str


def base_record(weights_fingerprint: str) -> bytes:
    return _Record(fingerprint=weights_fingerprint).model_dump_json(indent=2).encode() + b"\n"


def check_base_of_adapter(folder: Path, weights: Sequence[Path]) -> None:
    """An adapter that peft saved has no record of its base, and passes."""
    if not (path := folder / BASE_WEIGHTS).is_file():
        return
    if _Record.parse(read_json(path), str(path)).fingerprint != fingerprint(weights):
        raise MeshfitError(
            f"The weights in {weights[0].parent} are not those on which the adapter {folder} was "
            f"trained. Name those in its {ADAPTER_CONFIG}, or delete its {BASE_WEIGHTS} to use "
            "these anyway."
        )
