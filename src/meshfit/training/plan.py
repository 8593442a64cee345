"""The training plan: the one value that the cost model, the runtime and the reports all read.

A model is a row of units: the embedding is unit 0, layer `i` is unit `i + 1`, and the head,
with the final norm, comes last.
"""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from meshfit.hardware.cluster import Cluster
from meshfit.model.architecture import Architecture
from meshfit.training.job import Job, Schedule, Zero
from meshfit.values import Count, Index, NonNegative, Value

EMBEDDING = 0

Tier = Literal["device", "host", "disk"]


class Tiers(Value):
    weights: Tier = "device"
    gradients: Tier = "device"
    optimizer: Tier = "device"
    activations: Tier = "device"


class Stage(Value):
    # Ranges of layers, each [start, stop). The embedding goes with the first layer, and the head
    # with the last.
    chunks: tuple[tuple[Index, Index], ...] = Field(min_length=1)
    # The cluster's device numbers, by replica, then context position, then tensor position.
    ranks: tuple[NonNegativeInt, ...]
    dp: Count
    cp: Count = 1
    tp: Count = 1
    ep: Count = 1
    zero: Zero = 0
    # The stage's first so many layers keep only their input, and run again in the backward pass.
    recomputed_layers: Index = 0
    tiers: Tiers = Tiers()
    # Each replica's weight in the batch and in the sharded state. None means equal weights.
    batch_shares: tuple[NonNegative, ...] | None = None
    state_shares: tuple[NonNegative, ...] | None = None

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        if self.dp * self.cp * self.tp != len(self.ranks):
            raise ValueError(
                f"dp {self.dp} x cp {self.cp} x tp {self.tp} must equal the stage's "
                f"{len(self.ranks)} ranks"
            )
        if len(self.ranks) % self.ep:
            raise ValueError(f"ep {self.ep} must divide the stage's {len(self.ranks)} ranks")
        if any(start >= stop for start, stop in self.chunks):
            raise ValueError("each chunk needs at least one layer")
        if self.recomputed_layers > self.layer_count:
            raise ValueError(f"recomputed_layers must be at most the {self.layer_count} layers")
        for shares in (self.batch_shares, self.state_shares):
            if shares is not None and (len(shares) != self.dp or not any(shares)):
                raise ValueError(
                    f"shares need one number for each of {self.dp} replicas, not all 0"
                )
        return self

    @property
    def layer_count(self) -> int:
        return sum(stop - start for start, stop in self.chunks)

    @property
    def sharding(self) -> int:
        """The ZeRO level in effect: one replica has nobody to share with."""
        return self.zero if self.dp > 1 else 0

    @property
    def batch_fractions(self) -> tuple[float, ...]:
        return _fractions(self.batch_shares or (1.0,) * self.dp)

    @property
    def state_fractions(self) -> tuple[float, ...]:
        return _fractions(self.state_shares or (1.0,) * self.dp)

    @property
    def recomputed_units(self) -> frozenset[int]:
        units = [layer + 1 for start, stop in self.chunks for layer in range(start, stop)]
        return frozenset(units[: self.recomputed_layers])

    @property
    def replicas(self) -> tuple[tuple[int, ...], ...]:
        """The devices of each replica."""
        width = self.cp * self.tp
        return tuple(
            self.ranks[start : start + width] for start in range(0, len(self.ranks), width)
        )


def _fractions(shares: Sequence[float]) -> tuple[float, ...]:
    total = sum(shares)
    return tuple(share / total for share in shares)


class Plan(Value):
    engine: Literal["meshfit"] = "meshfit"
    job: Job
    schedule: Schedule = "1f1b"
    # One replica's micro-batch holds as many tokens as this many of the longest samples.
    micro_batch: Count
    stages: tuple[Stage, ...] = Field(min_length=1)
    model: Architecture
    cluster: Cluster

    @model_validator(mode="after")
    def _places_everything_once(self) -> Self:
        edges = sorted(chunk for stage in self.stages for chunk in stage.chunks)
        starts, stops = zip(*edges, strict=True)
        if (*starts, self.model.layers) != (0, *stops):
            raise ValueError(f"the stages must hold each of the {self.model.layers} layers once")
        ranks = [rank for stage in self.stages for rank in stage.ranks]
        if len(set(ranks)) != len(ranks) or max(ranks) >= self.cluster.size:
            raise ValueError(f"ranks must be distinct devices, from 0 to {self.cluster.size - 1}")
        return self

    @property
    def world_size(self) -> int:
        return sum(len(stage.ranks) for stage in self.stages)

    @property
    def head(self) -> int:
        return self.model.layers + 1

    @property
    def micro_batch_tokens(self) -> int:
        return self.micro_batch * self.job.longest

    def chunk_units(self, chunk: tuple[int, int]) -> range:
        start, stop = chunk
        return range(start + 1 if start else EMBEDDING, stop + 1 + (stop == self.model.layers))

    def units(self, stage: Stage) -> list[int]:
        return [unit for chunk in stage.chunks for unit in self.chunk_units(chunk)]

    def shares_embedding(self, stage: Stage) -> bool:
        """Whether the head on this stage reads the embedding's weight, and not one of its own."""
        ends = (stage.chunks[0][0], stage.chunks[-1][1])
        return self.model.tied_head and ends == (0, self.model.layers)
