"""The `--out` folder. It belongs to one job, and no other job ever writes to it."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from meshfit.errors import MeshfitError
from meshfit.files import read_json, write_text
from meshfit.runtime.checkpoint import saved_steps
from meshfit.runtime.run import StepRecord
from meshfit.values import without_format

FORMAT = 1
_LOCK = ".lock"
# Digests, whose values would tell a reader nothing.
_DIGESTS = {"config": "the model's config", "weights": "the first weights", "data": "the data"}


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def job(self) -> Path:
        return self.path / "job.json"

    @property
    def plan(self) -> Path:
        return self.path / "plan.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def model(self) -> Path:
        return self.path / "model"

    def check_is_ours(self) -> None:
        """Refuses a folder that holds something other than a run of meshfit."""
        if self.path.exists() and not self.path.is_dir():
            raise MeshfitError(f"--out {self.path} is a file. Give a new or empty folder.")
        if self.path.is_dir() and not self.job.is_file():
            others = sorted(p.name for p in self.path.iterdir() if not p.name.startswith("."))
            if others := [name for name in others if name != "lost+found"]:
                raise MeshfitError(
                    f"--out {self.path} already holds other files, such as {others[0]}, and is "
                    "never overwritten. Give a new or empty folder."
                )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / _LOCK).acquire(timeout=0)
        except Timeout as error:
            raise MeshfitError(
                f"Another run is writing to {self.path}. Wait for it, or give another --out."
            ) from error
        except OSError as error:
            raise MeshfitError(
                f"Cannot write to --out {self.path}: {error.strerror}. Give another folder."
            ) from error
        with lock:
            yield

    def claim(self, identity: Mapping[str, object], steps: int) -> int:
        """Takes the folder for this job, and gives the step to go on from. Call it locked."""
        self.check_is_ours()
        done = max(saved_steps(self.checkpoints), default=0)
        if self.job.is_file():
            before = without_format(read_json(self.job), FORMAT, str(self.job))
            if before.keys() != identity.keys():
                raise MeshfitError(f"{self.job} is not meshfit's. Give another --out.")
            # A job that never finished a step has nothing to lose.
            if done or self.model.exists() or self.records():
                self._check_same(before, identity)
        if done > steps:
            raise MeshfitError(
                f"{self.path} is already at step {done}, beyond --steps {steps}. Raise --steps, "
                "or give another --out."
            )
        if not done and self.model.exists():
            raise MeshfitError(
                f"{self.path} holds a finished model, but no checkpoint to go on from. Give "
                "another --out."
            )
        write_text(self.job, json.dumps({"format": FORMAT, **identity}, indent=2) + "\n")
        # Steps after the checkpoint will run again.
        write_text(self.metrics, "".join(_line(r) for r in self.records() if r.step <= done))
        return done

    def _check_same(self, before: Mapping[str, object], now: Mapping[str, object]) -> None:
        differences = [
            f"{_DIGESTS[key]} changed"
            if key in _DIGESTS
            else f"--{key.replace('_', '-')} was {before[key]}, not {value}"
            for key, value in now.items()
            if before[key] != value
        ]
        if differences:
            raise MeshfitError(
                f"--out {self.path} holds another job ({'; '.join(differences)}), and is never "
                "overwritten. Repeat that job's command to resume it, or give another --out."
            )

    def records(self) -> list[StepRecord]:
        """A line that a crash cut short is left out."""
        records = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.is_file() else ():
            with contextlib.suppress(ValueError):
                records.append(StepRecord.model_validate_json(line, extra="ignore"))
        return records

    def append(self, record: StepRecord, durable: bool) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(_line(record))
            if durable:
                file.flush()
                os.fsync(file.fileno())


def _line(record: StepRecord) -> str:
    return json.dumps(record.model_dump(exclude_none=True)) + "\n"
