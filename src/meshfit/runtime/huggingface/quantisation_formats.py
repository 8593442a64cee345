"""Reads from a config how a checkpoint is quantised, and refuses what cannot be dequantised."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from meshfit.errors import MeshfitError
from meshfit.files import read_json
from meshfit.model.config import Config
from meshfit.model.quantisation import quantisation_settings, read_quantisation

COMPRESSED_TENSORS, BITSANDBYTES = "compressed-tensors", "bitsandbytes"
_METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "mxfp4", COMPRESSED_TENSORS, BITSANDBYTES)
# The formats of compressed-tensors with one value in each element, and those with several.
_UNPACKED = ("dense", "float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized")
_PACKED = ("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized")


class QuantisationFormat(NamedTuple):
    """What is needed of `quantization_config`, beside the tensors, to dequantise them."""

    method: str | None = None
    # The rows and columns that share one scale. The last block of a matrix may be smaller.
    blocks: tuple[tuple[int, ...], ...] = ()
    packed_scheme: dict[str, Any] | None = None  # The config group of the packed weights.


def read_format(config: Path, model: str) -> QuantisationFormat:
    """Returns the format that the config states. `model` is the name for a refusal."""
    keys = Config(read_json(config), str(config))
    if (stored := read_quantisation(keys)) is None:
        if config.with_name("hf_quant_config.json").is_file():
            raise _refusal(model, "modelopt (hf_quant_config.json)")
        return QuantisationFormat()
    settings, method = quantisation_settings(keys), stored.method
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        method = BITSANDBYTES  # Its older configs name no method.
    if method not in _METHODS:
        raise _refusal(model, method)
    if "fp4" in (settings.get("expert_dtype"), keys.values.get("expert_dtype")):
        raise _refusal(model, f"{method}, with experts in fp4")
    if method == COMPRESSED_TENSORS:
        return _compressed_tensors(settings, model)
    if method == BITSANDBYTES:
        _require(BITSANDBYTES, model)
    # transformers' default, where the key is absent.
    block = settings.get("weight_block_size", (128, 128))
    return QuantisationFormat(method, (tuple(block),) if block else ())


def _compressed_tensors(settings: dict[str, Any], model: str) -> QuantisationFormat:
    if settings.get("transform_config"):
        raise _refusal(model, f"{COMPRESSED_TENSORS}, with rotated weights (transform_config)")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _refusal(model, f"{COMPRESSED_TENSORS}, in the format {sparsity}")
    groups = list(_weight_groups(settings))
    for group in groups:
        if group["format"] not in (*_UNPACKED, *_PACKED):
            raise _refusal(model, f"{COMPRESSED_TENSORS}, in the format {group['format']}")
        if group["weights"].get("actorder") in (True, "group", "dynamic"):
            raise _refusal(model, f"{COMPRESSED_TENSORS}, with reordered groups (actorder)")
    packed = [group for group in groups if group["format"] in _PACKED]
    if any(
        (g["format"], g["weights"]) != (packed[0]["format"], packed[0]["weights"]) for g in packed
    ):
        raise _refusal(model, f"{COMPRESSED_TENSORS}, with several packed schemes")
    if packed:
        _require(COMPRESSED_TENSORS, model)
    blocks = (_block(group["weights"]) for group in groups if group not in packed)
    return QuantisationFormat(
        COMPRESSED_TENSORS, tuple(filter(None, blocks)), packed[0] if packed else None
    )


def _weight_groups(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the config groups that quantise weights, each with its own format or the model's."""
    for group in (settings.get("config_groups") or {}).values():
        if isinstance(group, dict) and isinstance(group.get("weights"), dict):
            yield group | {"format": group.get("format") or settings.get("format")}


def _block(weights: dict[str, Any]) -> tuple[int, ...]:
    if isinstance(block := weights.get("block_structure"), list):
        return tuple(block)
    return (1, size) if (size := weights.get("group_size") or 0) > 0 else ()


def _require(package: str, model: str) -> None:
    if find_spec(package.replace("-", "_")) is None:
        raise MeshfitError(
            f"{model} is quantised with {package}, and dequantising it needs that package. Run: "
            f"pip install {package}"
        )


def _refusal(model: str, name: str) -> MeshfitError:
    return MeshfitError(
        f"{model} is quantised with {name}, which meshfit cannot dequantise. Use the unquantised "
        "model, or a checkpoint in fp8, MXFP4, compressed-tensors or bitsandbytes."
    )
