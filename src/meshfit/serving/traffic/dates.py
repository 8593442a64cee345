"""Reads a column of dates and times of day. The whole column decides how each is read."""

import contextlib
import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import accumulate, pairwise
from typing import NamedTuple

from meshfit.errors import MeshfitError
from meshfit.serving.traffic.cells import Column

_SECOND = 10**6  # Times here are in microseconds.
_MINUTE, _HOUR, _DAY = 60 * _SECOND, 3600 * _SECOND, 86400 * _SECOND
_CLOCK = re.compile(
    r"(?<!\d)(\d{1,3}):([0-5]\d)(?::([0-5]\d|60)(?:[.,:](\d+))?)?(?![\d:])"
    r"(?:\s*([ap])\.?\s?m\b\.?)?"
    r"(?:\s*(?:z|utc|gmt)(?![a-z]))?(?:\s*([-+])(\d\d?):?(\d\d)?\b)?",
)
_MINUTES_AND_SECONDS = re.compile(r"([0-5]?\d):([0-5]\d)[.,](\d+)")
_FILLER = re.compile(r"[t年月日]|at|of|st|nd|rd|th|(mon|tue|wed|thu|fri|sat|sun)[a-z]*")
_ZONE = re.compile(r"utc|[a-z]{1,3}t")
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_ORDERS = ("dmy", "mdy", "ymd")
_SAVE_AGAIN = "Format the column as yyyy-mm-dd hh:mm:ss.000 and save it again, or use the original."
_NOT_A_TIME = "is not a date and time. Write it as 2024-05-10 14:30:00.250, or remove the row."


class Times(NamedTuple):
    microseconds: list[int]  # From any origin.
    notes: list[str]


def parse_order(flag: str | None) -> str | None:
    if flag is not None and flag.lower() not in _ORDERS:
        raise MeshfitError(f"--date-order must be one of {', '.join(_ORDERS)}, not {flag!r}.")
    return flag and flag.lower()


def read_dates(column: Column, order: str | None) -> Times:
    if _MINUTES_AND_SECONDS.fullmatch(column.cells[0]):
        return _without_hours(column)
    times, notes = _iso(column.cells) or _spelt(column, order)
    if all(time % _SECOND == 0 for time in times) and len(set(times)) < len(times):
        if not re.search(r":\d\d:|T\d{6}", "\n".join(column.cells)):
            raise column.error(0, f"has no seconds, so requests pile up. {_SAVE_AGAIN}")
        notes.append("The times are whole seconds, so each second's requests arrive together.")
    return Times(times, notes)


def _iso(cells: list[str]) -> Times | None:
    """The usual spelling, which the standard library reads many times faster."""
    with contextlib.suppress(ValueError, TypeError):  # The second, if only some have an offset.
        moments = list(map(datetime.fromisoformat, cells))
        origin, tick = moments[0].replace(microsecond=0), timedelta(microseconds=1)
        return Times([(moment - origin) // tick for moment in moments], [])
    return None


def _fraction(digits: str | None) -> int:
    return int(digits[:6].ljust(6, "0")) if digits else 0


def _spelt(column: Column, order: str | None) -> Times:
    clocks, days, zoned = [], [], []
    for index, cell in enumerate(map(str.lower, column.cells)):
        if not (found := _CLOCK.search(cell)):
            # Spreadsheets leave out a time of exactly midnight.
            if not any(_day(cell, each) for each in _ORDERS):
                raise column.error(index, _NOT_A_TIME)
            found = _CLOCK.search(cell := f"{cell} 0:00")
            assert found
        hours, minutes, seconds, fraction, half, sign, east_h, east_min = found.groups()
        day = f"{cell[: found.start()]} {cell[found.end() :]}".strip()
        if int(hours) > (12 if half else 24 if day else 999):
            raise column.error(index, _NOT_A_TIME)
        hour = int(hours) % 12 + 12 * (half == "p") if half else int(hours)
        east = int(f"{sign}1") * (int(east_h) * 60 + int(east_min or 0)) if sign else 0
        clock = (hour * 60 + int(minutes) - east) * _MINUTE + int(seconds or 0) * _SECOND
        clocks.append(clock + _fraction(fraction))
        days.append(day)
        zoned.append(bool(sign) or found[0].endswith(("z", "utc", "gmt")))
    if (not zoned[0]) in zoned:
        raise column.error(
            zoned.index(not zoned[0]),
            f"has {'no' if zoned[0] else 'a'} UTC offset, unlike the first time. Write all alike.",
        )
    if not any(days):
        return _without_dates(column, clocks)
    starts = _day_starts(column, days, order)
    return Times([starts[day] + clock for day, clock in zip(days, clocks, strict=True)], [])


def _day(text: str, order: str) -> int | None:
    """The day's number, if `text` is a date in that order."""
    if elapsed := re.fullmatch(r"(\d+) days?,?", text):  # As pandas writes a duration.
        return int(elapsed[1]) + 1
    words = [word for word in re.findall(r"\d+|[^\W\d]+", text) if not _FILLER.fullmatch(word)]
    months = [_MONTHS.index(word[:3]) + 1 for word in words if word[:3] in _MONTHS]
    parts = [word for word in words if word[:3] not in _MONTHS and not _ZONE.fullmatch(word)]
    if months:  # A month's name leaves no doubt, wherever it stands.
        order = "yd" if parts and len(parts[0]) == 4 else "dy"
    if len(parts) != len(order) or not all(map(str.isdecimal, parts)):
        return None
    named = dict(zip(order, parts, strict=True))
    if len(named["y"]) not in (2, 4):
        return None
    try:
        year = int(named["y"]) + 2000 * (len(named["y"]) == 2)
        return datetime(year, months[0] if months else int(named["m"]), int(named["d"])).toordinal()
    except (ValueError, OverflowError):
        return None


def _day_starts(column: Column, days: list[str], order: str | None) -> dict[str, int]:
    """When each date starts, under the one order of day and month that fits them all."""
    readings: dict[str, dict[str, int]] = {each: {} for each in ([order] if order else _ORDERS)}
    zones: set[str] = set()
    for day in dict.fromkeys(days):
        numbers = {each: _day(day, each) for each in readings}
        readings = {each: readings[each] for each, number in numbers.items() if number}
        if not readings:
            fits = any(_day(day, each) for each in _ORDERS)
            clash = f"is not in the order {order or 'of the dates before it'}. Write all alike."
            raise column.error(days.index(day), clash if fits else _NOT_A_TIME)
        for each, reading in readings.items():
            reading[day] = (numbers[each] or 0) * _DAY
        words = (word for word in re.findall("[a-z]+", day) if word[:3] not in _MONTHS)
        zones |= {word for word in words if _ZONE.fullmatch(word) and not _FILLER.fullmatch(word)}
        if len(zones) > 1:
            raise column.error(
                days.index(day), "is in another time zone. Write offsets, as +01:00."
            )
    first, *others = readings.values()
    for other in others:
        for day in first:
            if first[day] - first[days[0]] != other[day] - other[days[0]]:
                raise column.error(
                    days.index(day),
                    f"is ambiguous: which is the day? Give --date-order {' or '.join(readings)}.",
                )
    return first


def _unwound(clocks: Sequence[int], turn: int) -> list[int] | None:
    """The readings of a clock that starts again every `turn`, if they are plainly in order."""
    gaps = [(later - earlier) % turn for earlier, later in pairwise(clocks)]
    if any(gap > turn / 4 for gap in gaps):
        return None
    return list(accumulate(gaps, initial=clocks[0]))


def _without_dates(column: Column, clocks: list[int]) -> Times:
    if re.fullmatch(r"\d+:\d+", column.cells[0]):
        raise column.error(0, f"may be hours and minutes, or minutes and seconds. {_SAVE_AGAIN}")
    if max(clocks) >= _DAY:  # Then they count from a start, not from midnight.
        return Times(clocks, [])
    if not (times := _unwound(clocks, _DAY)):
        # Out of order, the trace is taken to start after the day's longest lull.
        ordered = sorted(clocks)
        lull, start = max(((b - a) % _DAY, b) for a, b in pairwise([ordered[-1], *ordered]))
        if lull < _DAY / 4:
            raise column.error(0, f"has no date, and the rows are out of order. {_SAVE_AGAIN}")
        times = [start + (clock - start) % _DAY for clock in clocks]
    crosses = max(times) >= _DAY
    return Times(times, ["The times have no dates, and were taken to cross midnight."] * crosses)


def _without_hours(column: Column) -> Times:
    """Excel shows a time with a fraction as mm:ss.0, and saves what it shows."""
    clocks = []
    for index, cell in enumerate(column.cells):
        if not (found := _MINUTES_AND_SECONDS.fullmatch(cell)):
            raise column.error(index, "is not a time like the others. Mend or remove the row.")
        clocks.append(int(found[1]) * _MINUTE + int(found[2]) * _SECOND + _fraction(found[3]))
    if not (times := _unwound(clocks, _HOUR)):
        raise column.error(
            0, f"has lost its hour, and the rows' order does not tell it. {_SAVE_AGAIN}"
        )
    note = (
        "The times are minutes and seconds alone, as Excel rounds them. The hours were told from "
        "the rows' order. The original file is more exact."
    )
    return Times(times, [note])
