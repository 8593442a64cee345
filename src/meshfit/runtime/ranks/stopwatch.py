"""Times the phases of one rank's step, and the transfers that hold it up.

On an accelerator the host runs ahead, so the times are those of events in the device's stream.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from meshfit.runtime.ranks.pulse import Pulse


class Stopwatch:
    def __init__(self, device: torch.device, pulse: Pulse) -> None:
        self._module = None if device.type == "cpu" else torch.get_device_module(device)
        self._pulse, self._spans = pulse, list[tuple[str, Any, Any]]()

    @contextlib.contextmanager
    def phase(self, name: str, doing: str) -> Iterator[None]:
        self._pulse.begin(doing)
        start = self._mark()
        yield
        self._spans.append((name, start, self._mark()))

    @contextlib.contextmanager
    def blocked(self, axis: str, waits_for: str = "") -> Iterator[None]:
        """`waits_for` names the other ranks, if it is they who hold it up."""
        pulse, start = self._pulse, self._mark()
        pulse.waits_for = waits_for
        yield
        pulse.waits_for = ""
        pulse.move()
        self._spans.append((axis, start, self._mark()))

    def read(self) -> dict[str, float]:
        """The seconds by name since the last reading."""
        seconds: dict[str, float] = defaultdict(float)
        if self._module:
            self._module.current_stream().synchronize()
        for name, start, end in self._spans:
            seconds[name] += start.elapsed_time(end) / 1000 if self._module else end - start
        self._spans.clear()
        return seconds

    def _mark(self) -> Any:
        if not self._module:
            return time.perf_counter()
        event = self._module.Event(enable_timing=True)
        event.record()
        return event
