"""What a serving engine of some year does: the facts about it, as against what a profile fits."""

from functools import cache
from typing import Any, Literal

from meshfit.errors import MeshfitError, did_you_mean, nearest
from meshfit.files import read_packaged
from meshfit.hardware.device import Device
from meshfit.values import Count, Share, Value

VLLM, SGLANG, TRTLLM, LLAMA_CPP, OTHER = "vllm", "sglang", "trtllm", "llama.cpp", "other"
_OTHER_NAMES = {
    "tensorrtllm": TRTLLM,
    "tensorrt": TRTLLM,
    "llamacpp": LLAMA_CPP,
    "llamaserver": LLAMA_CPP,
}
_LARGE_GIB = 70


class Engine(Value):
    name: str
    # Whether prompts' chunks share a step with the decoding sequences, or else go first.
    mixes_phases: bool = True
    # Whether a request waits until its whole length fits, so that none is ever pre-empted.
    reserves_output: bool = False
    block_tokens: Count = 16
    # Whether every stage of a pipeline works at once, each on a batch of its own.
    fills_pipeline: bool = True
    # Whether a windowed layer gives back the blocks that have left its window.
    frees_windows: bool = True
    # Whether weights in host memory are multiplied there, or else are sent over in every step.
    computes_on_host: bool = False
    # What `memory_share` is a share of: the device, for everything; the device, for the weights
    # and the cache; or what is free once the model has run, for the cache.
    budget: Literal["all", "static", "free"] = "all"
    memory_share: Share = 0.9
    # Its default limits on a step's sequences and tokens: on small devices, and on large ones.
    max_batch: tuple[Count, Count]
    batch_tokens: tuple[Count, Count]

    def limits(self, device: Device) -> tuple[int, int]:
        """The default `max_batch` and `batch_tokens`."""
        large = device.memory_gib >= _LARGE_GIB and device.generation != "ampere"
        return self.max_batch[large], self.batch_tokens[large]


@cache
def _entries() -> dict[str, Any]:
    return read_packaged("meshfit.serving", "engines.toml")


def engine_name(name: str) -> str | None:
    """As meshfit spells it, if it is known."""
    plain = "".join(filter(str.isalnum, name.lower()))
    found = _OTHER_NAMES.get(plain, plain)
    return found if found in _entries() else None


@cache
def find_engine(name: str, year: int | None = None) -> Engine:
    """Without a year, as it is today."""
    if (found := engine_name(name)) is None:
        raise MeshfitError(
            f"--engine {name}: unknown engine.{did_you_mean(nearest(name, _entries())[:1])} "
            f"Choose among {', '.join(_entries())}."
        )
    keys = dict(_entries()[found])
    for until, older in sorted(keys.pop("until", {}).items(), reverse=True):
        if year and year <= int(until):
            keys |= older
    return Engine(name=found, **keys)
