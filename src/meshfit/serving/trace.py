"""Requests as they arrive."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from meshfit.errors import MeshfitError


@dataclass(frozen=True)
class Trace:
    """Request `i` is entry `i` of each list. Arrivals are in order, and the first is at 0."""

    name: str
    arrival_s: list[float]
    input_tokens: list[int]  # At least 1, as are the outputs.
    output_tokens: list[int]
    # An id for each block of a prompt. Prompts that agree in an id agree up to that block's end.
    prefixes: list[tuple[int, ...]] | None = None
    prefix_block_tokens: int = 512
    notes: tuple[str, ...] = ()  # What was skipped or assumed, as sentences.

    def __len__(self) -> int:
        return len(self.arrival_s)

    @property
    def rate(self) -> float | None:
        """Requests a second. None if they all come at once."""
        return (len(self) - 1) / self.arrival_s[-1] if self and self.arrival_s[-1] else None

    def lengths(self) -> list[int]:
        """Each request's tokens, prompt and output together."""
        pairs = zip(self.input_tokens, self.output_tokens, strict=True)
        return [prompt + output for prompt, output in pairs]

    def within(self, context: int) -> list[int]:
        """The requests that are no longer than `context`."""
        return [index for index, length in enumerate(self.lengths()) if length <= context]

    def at_rate(self, rate: float) -> Self:
        """The same requests, with every gap stretched alike to give `rate` a second."""
        if self.rate is None:
            raise MeshfitError(
                f"The requests of {self.name} all arrive at once, so it has no rate to change. "
                "Leave out --rate."
            )
        last_s, new_last_s = self.arrival_s[-1], (len(self) - 1) / rate
        return replace(self, arrival_s=[each / last_s * new_last_s for each in self.arrival_s])

    def take(self, indices: Iterable[int]) -> Self:
        """Those requests, at the same distances from each other. `indices` must ascend."""
        kept = list(indices)
        first_s = self.arrival_s[kept[0]] if kept else 0.0
        return replace(
            self,
            arrival_s=[self.arrival_s[i] - first_s for i in kept],
            input_tokens=[self.input_tokens[i] for i in kept],
            output_tokens=[self.output_tokens[i] for i in kept],
            prefixes=self.prefixes and [self.prefixes[i] for i in kept],
        )
