"""Requests as they arrive."""

from dataclasses import dataclass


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
        return (len(self) - 1) / self.arrival_s[-1] if self.arrival_s[-1] else None
