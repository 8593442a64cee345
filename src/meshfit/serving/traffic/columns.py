"""Tells a trace's columns, and the unit of its times, from their names."""

import re
from collections.abc import Sequence
from pathlib import Path

from meshfit.errors import MeshfitError, did_you_mean, nearest
from meshfit.table import column_name

ROLES = ("the arrival time", "the input tokens", "the output tokens")

_UNITS = {
    "s": "s sec secs second seconds",
    "ms": "ms msec millis millisecond milliseconds",
    "us": "us µs μs usec micros microsecond microseconds",
    "ns": "ns nsec nanos nanosecond nanoseconds",
    "min": "min mins minute minutes",
    "h": "h hour hours",
    "days": "d day days",
}
UNIT_NAMED = {word: unit for unit, words in _UNITS.items() for word in words.split()}

# Patterns of names without their spaces and units. For each role, the surer come first.
_WHEN = "(time|timestamp|ts|at|offset|date|datetime)"
_COUNT = "(tokens?|toks?|len|length|size)+(count)?"
_PATTERNS = (
    (
        f"(request|req)?(arrival|arrive|arrived)s?{_WHEN}?",
        f"(request|req)?(timestamps?|ts|datetime|timegenerated|(created|received){_WHEN}?)",
        f"(request|req)?(start|started|sent|send|submit|submitted|queued){_WHEN}?|request{_WHEN}",
        "time|t|offset|(relative|rel|event)time|epoch|unixtime",
        "date|",  # A unit alone, as in `seconds`, leaves no name.
    ),
    (
        f"(num|n|total)?(input|prompt|context|prefill|request|in){_COUNT}|tokens(in|prompt)|isl",
        "inputs?|prompts?|in|promptevalcount|inputsequencelength",
    ),
    (
        f"(num|n|total)?(output|completion|generated|generation|gen|decode|response|out){_COUNT}"
        "|tokens(out|completion)|tokensize|osl",
        "outputs?|completions?|out|evalcount|outputsequencelength",
    ),
)

# The columns of published formats, and what their times are. Azure's are dates.
_FORMATS = {
    "timestamp inputlength outputlength hashids": "ms",  # Mooncake
    "timestamp model requesttokens responsetokens totaltokens logtype": "s",  # BurstGPT
    "arrivedat numprefilltokens numdecodetokens": "s",  # Vidur
    "arrivaltimestamp promptsize tokensize": "s",  # Splitwise
    "timestamp contexttokens generatedtokens": "dates",  # Azure
}


def _words(heading: str) -> list[str]:
    return column_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading)).split("_")


def bare(heading: str) -> str:
    """`Hash IDs` and `hash_ids` both give `hashids`."""
    return column_name(heading).replace("_", "")


def unit_in(heading: str) -> str | None:
    """`arrival_s`, `timestampMs` and `Time (ms)` each name one."""
    return next((UNIT_NAMED[word] for word in _words(heading) if word in UNIT_NAMED), None)


def format_unit(headings: Sequence[str], time: str) -> str | None:
    """What a published format's times are, if these are its columns and `time` is its own."""
    names = set(map(bare, headings))
    for wanted, unit in _FORMATS.items():
        if names.issuperset(wanted.split()) and bare(time) == wanted.split()[0]:
            return unit
    return None


def _name(heading: str, role: int) -> str:
    # JSON logs nest their fields, as in `response.usage.prompt_tokens`.
    words = _words(re.sub(r"^(\w+\.)*(usage|response|request|body|metrics)\.(?!tok)", "", heading))
    if role:
        return "".join(words)
    kept = [word for word in words if word not in UNIT_NAMED and (word != "in" or not words[1:])]
    return "".join([word for word in kept if word not in ("utc", "unix", "epoch")] or kept)


def _candidates(headings: Sequence[str], role: int, named: str | None) -> list[int]:
    if named:
        exact = [at for at, heading in enumerate(headings) if heading.strip() == named]
        return exact or [at for at, heading in enumerate(headings) if bare(heading) == bare(named)]
    names = {at: _name(heading, role) for at, heading in enumerate(headings) if bare(heading)}
    for pattern in _PATTERNS[role]:
        if found := [at for at, name in names.items() if re.fullmatch(pattern, name)]:
            return found
    return []


def parse_columns(flag: str | None) -> list[str | None]:
    """The three names in `--columns`. One that is left empty is told as usual."""
    names = [name.strip() or None for name in (",," if flag is None else flag).split(",")]
    if len(names) != len(ROLES):
        raise MeshfitError(f"--columns takes three names, as in TIME,INPUT,OUTPUT, not {flag!r}.")
    return names


def lacking(headings: Sequence[str], named: Sequence[str | None]) -> list[int]:
    return [role for role, name in enumerate(named) if not _candidates(headings, role, name)]


def choose(headings: Sequence[str], named: Sequence[str | None], path: Path) -> list[int]:
    """The place of each role's column."""
    places = []
    for role, name in enumerate(named):
        found = _candidates(headings, role, name)
        if len(found) == 1:
            places += found
            continue
        has = ", ".join(repr(heading.strip())[:40] for heading in headings[:20])
        fix = "Name the three with --columns TIME,INPUT,OUTPUT."
        if found:
            both = " and ".join(repr(headings[at]) for at in found)
            fix = "Remove one." if len({bare(headings[at]) for at in found}) == 1 else fix
            raise MeshfitError(f"{path}: {both} could each be {ROLES[role]}. {fix}")
        if name:
            hint = did_you_mean(nearest(name, headings)[:1]) or f" Its columns are {has}."
            raise MeshfitError(f"{path} has no column {name!r}.{hint}")
        if not any(re.match(r"\W*[^\W\d]", heading) for heading in headings):
            fix = "Add a header such as arrival_s,input_tokens,output_tokens."
        raise MeshfitError(f"{path}: cannot tell which of {has} is {ROLES[role]}. {fix}")
    if len(set(places)) < len(places):
        raise MeshfitError("--columns must name three different columns.")
    return places
