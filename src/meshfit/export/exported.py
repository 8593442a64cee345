"""What an export gives: one file, and what its user must know."""

from typing import NamedTuple


class Exported(NamedTuple):
    target: str
    content: str
    checked_against: str  # The release whose own parser the tests run.
    notes: tuple[str, ...] = ()

    def as_json(self) -> dict[str, object]:
        return self._asdict() | {"notes": list(self.notes)}
