"""What a rank is doing, for the thread that reports its heartbeats and hears its signals."""

import contextlib
import signal
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from meshfit.diagnosis.hangs import Beat

# Long enough for one rank to download a model or write a checkpoint while the others wait.
PATIENCE_S = 3600.0
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")


@dataclass
class Pulse:
    """The fields of `Beat` come first."""

    step: int = 0
    doing: str = "starting"
    moves: int = 0
    waits_for: str = ""
    patience_s: float = PATIENCE_S
    silence_s: float = 120.0  # Loading a library keeps other threads from running.
    # While there are steps to lose, a signal only sets `stop`, and the run saves before it ends.
    saves_first: bool = False
    stop: int = 0
    # Records why the run ends, and the ranks that hang, if they do.
    last_words: Callable[[str, Sequence[int] | None], None] = lambda *_: None

    def beat(self) -> Beat:
        return Beat(*(getattr(self, name) for name in Beat._fields))

    def move(self) -> None:
        self.moves += 1

    def begin(self, doing: str, patience_s: float | None = None) -> None:
        self.move()
        self.doing, self.patience_s = doing, patience_s or self.patience_s

    def heeds(self, number: int) -> bool:
        """False if the signal must end the rank at once."""
        if self.saves_first:
            self.stop = self.stop or number
        return self.saves_first


def stop_signals() -> list[signal.Signals]:
    """Under nohup, a hang-up stays ignored."""
    known = (signal.Signals[name] for name in _STOP_SIGNALS if hasattr(signal, name))
    return [s for s in known if s.name != "SIGHUP" or signal.getsignal(s) != signal.SIG_IGN]


@contextlib.contextmanager
def handled(numbers: Iterable[int], handler: Callable[..., None] | int) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, each in before.items():
            signal.signal(number, each)


@contextlib.contextmanager
def signals_to_socket(numbers: Iterable[int]) -> Iterator[socket.socket]:
    """Handlers wait for the main thread, which may be in a collective; this socket does not."""
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        before = signal.set_wakeup_fd(writer.fileno())
        try:
            with handled(numbers, lambda *_: None):
                yield reader
        finally:
            signal.set_wakeup_fd(before)
