"""Reads which base model a PEFT adapter belongs to."""

from pathlib import Path

from meshfit.errors import MeshfitError
from meshfit.files import read_json
from meshfit.values import Value

ADAPTER_CONFIG = "adapter_config.json"


class Adapter(Value):
    """The base model of a PEFT adapter, as its config names it."""

    base: str
    revision: str | None = None


def read_adapter(path: Path) -> Adapter:
    """Reads an `adapter_config.json`."""
    keys = read_json(path)
    base = keys.get("base_model_name_or_path")
    if not isinstance(base, str) or not base.strip():
        raise MeshfitError(
            f"{path}, base_model_name_or_path: the adapter does not name its base model. Put the "
            "model's hub id or folder there."
        )
    return Adapter.parse({"base": base, "revision": keys.get("revision") or None}, str(path))
