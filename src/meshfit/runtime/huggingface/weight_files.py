"""Which files hold a model's weights."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from meshfit.errors import MeshfitError
from meshfit.files import read_json


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if index.is_file():
        names = read_json(index).get("weight_map")
        if not isinstance(names, dict):
            raise MeshfitError(f"{index}, weight_map: this key is required. Copy the file again.")
        files = [folder / name for name in sorted(set(map(str, names.values())))]
        if missing := [file.name for file in files if not file.is_file()]:
            raise MeshfitError(
                f"{folder} lacks {missing[0]}, which its index names. Fetch it again."
            )
        return files
    raise MeshfitError(
        f"{folder} has no model.safetensors. Save the model as safetensors, which meshfit reads "
        "because loading them runs no code, or add --from-scratch."
    )


def fingerprint(files: Sequence[Path]) -> str:
    """Tells one set of weights from another by their sizes and 64 small samples of each file."""
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        digest.update(b"%d" % size)
        with path.open("rb") as file:
            for sample in range(64):
                file.seek(size * sample // 64)
                digest.update(file.read(16384))
    return digest.hexdigest()[:16]
