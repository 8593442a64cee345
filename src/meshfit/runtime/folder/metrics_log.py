"""`metrics.jsonl`, which ends with each step exactly once."""

import contextlib
import json
import threading
from pathlib import Path

from meshfit.files import read_lines, sync, write_text
from meshfit.runtime.run import StepRecord


def read_records(path: Path) -> list[StepRecord]:
    return StepRecord.of_lines(read_lines(path))


class MetricsLog:
    """Lines that a full disk refuses wait in memory. No checkpoint counts until they are out."""

    def __init__(self, path: Path, done: int) -> None:
        """Steps after `done` will run again."""
        kept = {record.step: record for record in read_records(path) if record.step <= done}
        write_text(path, "".join(map(_line, kept.values())))
        self._path, self._waiting, self._writing = path, bytearray(), threading.Lock()

    def append(self, record: StepRecord) -> None:
        with self._writing, contextlib.suppress(OSError):
            self._waiting += _line(record).encode()
            self._flush()

    def sync(self) -> None:
        with self._writing:
            self._flush()
        sync(self._path)

    def _flush(self) -> None:
        with self._path.open("ab", buffering=0) as file:
            while self._waiting:
                del self._waiting[: file.write(self._waiting)]


def _line(record: StepRecord) -> str:
    return json.dumps(record.model_dump(exclude_none=True)) + "\n"
