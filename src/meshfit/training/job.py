"""What is to be trained, and the parts of the layout that the user has fixed."""

from collections.abc import Iterable
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from meshfit.hardware.cluster import Cluster
from meshfit.values import Count, Index, Positive, Precision, Share, Value

MAX_SEQ_LEN = 2**24
MAX_GLOBAL_BATCH = 2**17

Zero = Annotated[int, Field(ge=0, le=3)]
Schedule = Literal["gpipe", "1f1b", "interleaved", "zero-bubble"]


class Sample(NamedTuple):
    """The shape of some tokens: their documents' lengths, and how many of them have a label."""

    documents: tuple[int, ...]
    labelled: int

    @property
    def tokens(self) -> int:
        return sum(self.documents)

    @classmethod
    def join(cls, samples: Iterable["Sample"]) -> "Sample":
        parts = list(samples)
        documents = tuple(length for part in parts for length in part.documents)
        return cls(documents, sum(part.labelled for part in parts))


class Lengths(Value):
    """A data set's lengths in tokens. Memory is planned for the longest, time for the mean."""

    longest: Count
    mean: Positive
    mean_document: Positive
    labelled_share: Share


class Job(Value):
    seq_len: Annotated[Count, Field(le=MAX_SEQ_LEN)]
    global_batch: Annotated[Count, Field(le=MAX_GLOBAL_BATCH)]
    precision: Precision
    # Without data, every sample is one document of `seq_len` labelled tokens.
    lengths: Lengths | None = None

    @property
    def longest(self) -> int:
        return self.lengths.longest if self.lengths else self.seq_len

    @property
    def typical_sample(self) -> Sample:
        if self.lengths is None:
            return Sample((self.seq_len,), self.seq_len)
        tokens = round(self.lengths.mean)
        count = max(1, round(tokens / self.lengths.mean_document))
        documents = tuple((tokens + i) // count for i in range(count))
        return Sample(documents, round(tokens * self.lengths.labelled_share))


def default_precision(cluster: Cluster) -> Precision:
    """bf16 on accelerators that all have it. fp16 needs loss scaling, so it is the last resort."""
    choices: list[Precision] = ["fp32", "bf16"] if cluster.on_cpu else ["bf16", "fp32"]
    usable = (p for p in choices if all(device.peak_tflops(p) for device in cluster.device_types))
    return next(usable, "fp16")


def _recompute(value: object) -> object:
    if isinstance(value, str) and value not in ("none", "selective", "full"):
        if not value.isdecimal():
            raise ValueError(f"must be none, full or a number of layers, not {value!r}")
        return int(value)
    return value


class Pins(Value):
    """None leaves a choice to the search."""

    dp: Count | None = None
    tp: Count | None = None
    pp: Count | None = None
    cp: Count | None = None
    ep: Count | None = None
    zero: Zero | None = None
    micro_batch: Count | None = None
    recompute: Annotated[
        Literal["none", "selective", "full"] | Index | None, BeforeValidator(_recompute)
    ] = None
    schedule: Schedule | None = None
    offload: Literal["none", "optimizer", "host", "disk"] | None = None

    @property
    def flags(self) -> dict[str, str]:
        """The pins that are set, each as it is typed."""
        return {
            name: f"--{name.replace('_', '-')} {value}"
            for name, value in self.model_dump(exclude_none=True).items()
        }

    @property
    def least_ranks(self) -> int:
        return (self.dp or 1) * (self.tp or 1) * (self.pp or 1) * (self.cp or 1)
