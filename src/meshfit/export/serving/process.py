"""Commands as values: a script spells them out, and a supervisor can start them as they are."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from meshfit.errors import MeshfitError

LOOPBACK = "127.0.0.1"


class Variable(NamedTuple):
    """What a plan cannot know, and the environment must say."""

    name: str
    meaning: str  # It follows "Set NAME to".
    default: str | None = None


class Address(NamedTuple):
    """That at which the other nodes reach one of `Deployment.nodes`."""

    node: int


class Joined(NamedTuple):
    parts: tuple[str | Address, ...]


Word = str | Variable | Address | Joined


class Process(NamedTuple):
    name: str
    node: int  # Its place in `Deployment.nodes`.
    argv: tuple[Word, ...]
    environment: Mapping[str, Word]
    host: str | Address
    port: int | None  # None on a replica's further nodes, which take no requests.
    is_router: bool = False
    health: str = "/health"  # Answers 200 once the process serves.
    cores: int = 0  # If its devices are a CPU's.


class Deployment(NamedTuple):
    nodes: tuple[int, ...]  # As the cluster numbers them.
    processes: tuple[Process, ...]  # The router, if there is one, is last.
    checked_against: str
    notes: tuple[str, ...]

    @property
    def entry(self) -> Process:
        """Where clients send their requests."""
        return next(each for each in reversed(self.processes) if each.port)

    @property
    def variables(self) -> list[Variable]:
        words = (word for process in self.processes for word in process.argv)
        return list(dict.fromkeys(word for word in words if isinstance(word, Variable)))


def resolve(word: Word, values: Mapping[str, str], addresses: Sequence[str] = ()) -> str:
    """As the script's shell would, with `values` for its environment."""
    if isinstance(word, Joined):
        return "".join(resolve(part, values, addresses) for part in word.parts)
    if isinstance(word, Address):
        return addresses[word.node]
    if isinstance(word, str):
        return word
    if not (value := values.get(word.name) or word.default):
        raise MeshfitError(f"Set {word.name} to {word.meaning}.")
    return value


def flags(settings: Mapping[str, Word | float | bool | None]) -> list[Word]:
    """True is a flag without a value. None and False are left out."""
    words: list[Word] = []
    for flag, value in settings.items():
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words += [flag, f"{value:.10g}" if isinstance(value, int | float) else value]
    return words


def commas(numbers: Sequence[int]) -> str:
    return ",".join(map(str, numbers))
