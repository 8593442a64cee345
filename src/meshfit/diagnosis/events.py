"""`events.jsonl`: what happened to a run, beyond its steps."""

import contextlib
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from meshfit.files import read_lines
from meshfit.values import Index, Value

Kind = Literal["start", "checkpoint", "slow", "hang", "stop"]


class RunEvent(Value):
    time: str
    kind: str
    text: str
    ranks: tuple[Index, ...] = ()


def log_event(path: Path, kind: Kind, text: str, ranks: Sequence[int] = ()) -> None:
    """A full disk loses the line, and not the run."""
    now = datetime.now(UTC).isoformat(timespec="seconds")
    line = RunEvent(time=now, kind=kind, text=text, ranks=tuple(ranks)).model_dump_json()
    with contextlib.suppress(OSError), path.open("ab+") as file:
        file.seek(max(0, file.tell() - 1))
        cut_short = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * cut_short + line.encode() + b"\n")


def split_hangs(events: Sequence[RunEvent]) -> tuple[list[RunEvent], list[RunEvent]]:
    """Those of a run's earlier starts, and those of its latest, which two nodes may each log."""
    latest = max((i for i, event in enumerate(events) if event.kind == "start"), default=0)
    earlier = [event for event in events[:latest] if event.kind == "hang"]
    return earlier, [event for event in events[latest:] if event.kind == "hang"]


def read_events(path: Path) -> list[RunEvent]:
    return RunEvent.of_lines(read_lines(path))
