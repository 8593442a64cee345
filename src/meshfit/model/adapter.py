"""Reads what planning and serving need from a PEFT adapter's `adapter_config.json`."""

from pathlib import Path

from meshfit.errors import MeshfitError
from meshfit.files import read_json
from meshfit.values import Count, Value

ADAPTER_CONFIG = "adapter_config.json"
# The settings with which an adapter is more than one pair of low-rank matrices for each module.
_BEYOND_PLAIN_LORA = (
    "alora_invocation_tokens",
    "alpha_pattern",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "rank_pattern",
    "target_parameters",
    "trainable_token_indices",
    "use_dora",
    "use_qalora",
)
# These initialisations change the base model's weights, which peft does again when it loads them.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class Adapter(Value):
    """A PEFT adapter, which names the base model that it is applied to."""

    base: str
    revision: str | None = None  # The base's.
    rank: Count | None = None
    # The keys of its config by which it differs from plain LoRA, which is all that engines serve.
    extras: tuple[str, ...] = ()


def read_adapter(path: Path, base: str | None = None) -> Adapter:
    """Reads an `adapter_config.json`. `base` replaces the base model that it names."""
    keys = read_json(path)
    revision = None if base else keys.get("revision") or None
    base = base or keys.get("base_model_name_or_path")
    if not isinstance(base, str) or not base.strip():
        raise MeshfitError(
            f"{path}, base_model_name_or_path: the adapter does not name its base model. Put the "
            "model's hub id or folder there."
        )
    extras = [key for key in _BEYOND_PLAIN_LORA if keys.get(key)]
    if keys.get("peft_type") != "LORA":
        extras.append("peft_type")
    if keys.get("bias", "none") != "none":
        extras.append("bias")
    if str(keys.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        extras.append("init_lora_weights")
    fields = {"base": base, "revision": revision, "rank": keys.get("r") or None, "extras": extras}
    return Adapter.parse(fields, str(path))
