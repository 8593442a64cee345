"""Which devices, formats and features each serving engine has, as its newest source says."""

from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from meshfit.hardware.device import Device
from meshfit.serving.engine import LLAMA_CPP, OTHER, SGLANG, TRTLLM, VLLM
from meshfit.serving.formats import CACHE_BITS, WEIGHTS

Platform = Literal["cuda", "rocm", "cpu", "apple", "tpu", "gaudi"]

# NVIDIA's generations, and AMD's, from the oldest.
_CUDA = ("volta", "turing", "ampere", "ada", "hopper", "blackwell", "blackwell-rtx")
_ROCM = ("cdna2", "cdna3", "cdna4")
_BY_NAME: dict[str, Platform] = {
    "apple": "apple",
    "tpu": "tpu",
    "gaudi": "gaudi",
    "amd": "rocm",
    "radeon": "rocm",
    "rdna": "rocm",
    "cdna": "rocm",
}


def platform(device: Device) -> Platform:
    """A device whose names say nothing else is taken for NVIDIA's."""
    if device.kind == "cpu":
        return "cpu"
    if device.generation in _CUDA:
        return "cuda"
    names = f"{device.generation} {device.id} {device.reported_name}".lower()
    return next((found for word, found in _BY_NAME.items() if word in names), "cuda")


def lacks_bf16(device: Device) -> bool:
    return platform(device) == "cuda" and bool(device.fp16_tflops) and not device.bf16_tflops


def is_among(device: Device, where: Collection[str]) -> bool:
    """`where` names generations and whole platforms. An unknown generation counts as a new one."""
    if device.generation in _CUDA or device.generation in _ROCM:
        return device.generation in where or platform(device) in where
    kind = platform(device)
    return kind in where or {"cuda": "blackwell", "rocm": "cdna3"}.get(kind) in where


def _since(generation: str, *others: str) -> frozenset[str]:
    return frozenset((*_CUDA[_CUDA.index(generation) :], *others))


class Support(NamedTuple):
    title: str
    devices: Collection[str]
    # For each format, the devices that run it, of those above.
    weights: Mapping[str, Collection[str]]
    caches: Mapping[str, Collection[str]]
    offloads: Collection[str]
    splits_pools: Collection[str]  # The devices on which it does.
    speculates: Collection[str]


_ALL = frozenset(("cuda", "rocm", "cpu", "apple", "tpu", "gaudi"))
_GPUS = frozenset(("cuda", "rocm"))
# Where a device has no bf16, fp16 stands in for it.
_WIDE = {"bf16": _ALL, "fp16": _ALL - {"tpu"}}
_OFFLOADS = ("weights", "experts", "cache")

SUPPORT = {
    VLLM: Support(
        "vLLM",
        devices=_ALL - {"apple"},
        weights=_WIDE
        | {
            "fp8": _since("turing", "cdna3", "cdna4", "tpu", "gaudi"),
            "int8": _since("turing", "rocm", "cpu", "tpu"),
            "int4": _since("turing", "rocm", "cpu", "gaudi"),
            "nvfp4": _since("turing", "cdna3", "cdna4"),
            "mxfp4": _since("ampere", "cdna3", "cdna4"),
        },
        caches=_WIDE | {"fp8": _since("ampere", "cdna3", "cdna4", "tpu"), "int8": _GPUS},
        offloads=_OFFLOADS,
        splits_pools=_GPUS,
        speculates=_GPUS,
    ),
    SGLANG: Support(
        "SGLang",
        devices=_since("turing", "cdna3", "cdna4"),
        weights=_WIDE
        | {
            "fp8": _since("ampere", "rocm"),
            "int8": _since("turing"),
            "int4": _since("ampere", "rocm"),
            "nvfp4": _since("ampere", "rocm"),
            "mxfp4": _since("ampere", "rocm"),
        },
        caches=_WIDE | {"fp8": _since("ampere", "rocm")},
        offloads=("weights", "cache"),
        splits_pools=_GPUS,
        speculates=_GPUS,
    ),
    TRTLLM: Support(
        "TensorRT-LLM",
        devices=_since("ampere"),
        weights=_WIDE
        | {
            "fp8": _since("ada"),
            "int4": ("ampere", "ada", "hopper"),
            "nvfp4": _since("blackwell"),
            "mxfp4": _since("hopper"),
        },
        caches=_WIDE | {"fp8": _GPUS},
        offloads=("cache",),
        splits_pools=_GPUS,
        speculates=_GPUS,
    ),
    LLAMA_CPP: Support(
        "llama.cpp",
        devices=_ALL - {"tpu", "gaudi"},
        weights=_WIDE
        | {name: _ALL for name, form in WEIGHTS.items() if form.gguf or name in ("fp32", "mxfp4")},
        caches=_WIDE | {"q8_0": _ALL, "q4_0": _ALL},
        offloads=_OFFLOADS,
        splits_pools=(),
        speculates=_ALL,
    ),
    OTHER: Support(
        "the engine",
        devices=_ALL,
        weights=dict.fromkeys(WEIGHTS, _ALL),
        caches=dict.fromkeys(CACHE_BITS, _ALL),
        offloads=_OFFLOADS,
        splits_pools=_ALL,
        speculates=_ALL,
    ),
}
