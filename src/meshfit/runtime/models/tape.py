"""Selective recomputation: a block's first run keeps a few results, and its second reuses them."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator

from torch import Tensor

Results = tuple[Tensor, ...]
# With the versions that they had, since a model may go on to change a result in place.
Kept = deque[tuple[Results, list[int]]]


class Tape:
    def __init__(self) -> None:
        self._kept: Kept | None = None
        self._replays = False
        self._matmuls = 0

    @property
    def running(self) -> bool:
        return self._kept is not None

    @contextlib.contextmanager
    def run(self, kept: Kept | None, replays: bool) -> Iterator[None]:
        """Records into `kept`, or replays it. With None, everything is computed."""
        self._kept, self._replays, self._matmuls = kept, replays, 0
        try:
            yield
        finally:
            self._kept = None

    def keep(self, compute: Callable[[], Results]) -> Results:
        if self._kept is None:
            return compute()
        if self._replays:
            results, versions = self._kept.popleft()
            return results if _versions(results) == versions else compute()
        results = compute()
        self._kept.append((results, _versions(results)))
        return results

    def keep_every_other(self, matmul: Callable[[], Tensor]) -> Tensor:
        self._matmuls += 1
        return self.keep(lambda: (matmul(),))[0] if self._matmuls % 2 else matmul()


def _versions(results: Results) -> list[int]:
    return [result._version for result in results]
