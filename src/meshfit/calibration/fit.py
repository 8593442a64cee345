"""Fits a profile's constants to runs: robust least squares on logarithms, held by a prior."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from meshfit.calibration.forecast import Forecast
from meshfit.cost.profile import Errors, Profile, generation, is_share
from meshfit.files import read_packaged
from meshfit.training.engine import OTHER, find_engine

Array = NDArray[np.float64]
# Errors below this count by their square, and larger ones by their size, as a median does.
_NOISE = 0.03
# Runs of one source share their quirks, so together they weigh at most as this many.
_INDEPENDENT_RUNS = 8
_NUDGE, _LONGEST_STEP, _SETTLED = 1e-4, 0.7, 0.01
_FEW_RUNS = 100
_NEWEST_YEAR = 2026


@cache
def _priors() -> dict[str, Any]:
    return read_packaged("meshfit.calibration", "priors.toml")


def physical_profile() -> Profile:
    """What is believed before any run is seen."""
    shared = {name: keys["value"] for part in _priors().values() for name, keys in part.items()}
    return Profile(year=_NEWEST_YEAR, errors=Errors(measured=0.5, unmeasured=0.5), shared=shared)


class _Knob(NamedTuple):
    """A constant, or its factor for an age, an engine or a generation."""

    name: str
    table: str
    group: str
    spread: float


class _Target(NamedTuple):
    forecast: Forecast
    log_error: Callable[[Forecast], float]
    # 0 for a measurement. For a verdict on memory, the sign of the errors that contradict it.
    side: int = 0


def _time_targets(forecasts: Sequence[Forecast]) -> list[_Target]:
    timed = (f for f in forecasts if f.run.measured.step_s)
    return [_Target(f, lambda f: math.log1p(f.step_error or 0)) for f in timed]


def _memory_targets(forecasts: Sequence[Forecast]) -> list[_Target]:
    def overflow(forecast: Forecast) -> float:
        rank = forecast.prediction.tightest
        return math.log(rank.needed_gib / rank.usable_gib)

    targets = []
    for f in forecasts:
        if f.run.measured.peak_memory_gib:
            targets.append(_Target(f, lambda f: math.log1p(f.memory_error or 0)))
        elif f.run.measured.fitted is not None:
            targets.append(_Target(f, overflow, 1 if f.run.measured.fitted else -1))
    return targets


_AIMS = {"time": _time_targets, "memory": _memory_targets}


class _Part:
    """The constants of time, or those of memory. Neither changes the other's prediction."""

    def __init__(self, priors: dict[str, Any], targets: list[_Target], start: Profile) -> None:
        self.targets, self._start = targets, start
        groups = [self._groups(target.forecast) for target in targets]
        self._knobs = [
            _Knob(name, table, group, keys[key])
            for name, keys in priors.items()
            for key, table in _TABLES.items()
            if key in keys
            for group in sorted({each[table][0] for each in groups if each[table][1]})
        ]
        # How far each target's constant moves for a unit of each knob.
        self._reach = np.array(
            [
                [(each[k.table][0] == k.group) * each[k.table][1] for k in self._knobs]
                for each in groups
            ]
        )
        self._slopes = np.zeros_like(self._reach, dtype=float)
        self.fitted = np.zeros(len(self._knobs))

    def _groups(self, forecast: Forecast) -> dict[str, tuple[str, float]]:
        setting = forecast.prediction.setting
        return {
            "shared": ("", 1),
            "per_year_of_age": ("", self._start.age(setting.year)),
            "engines": (setting.engine.name, setting.engine.name != OTHER),
            "generations": (generation(setting.cluster.device_types[0]), 1),
        }

    def apply(self, profile: Profile, moves: Array) -> Profile:
        """`moves` are logarithms of factors on the starting profile's values."""
        content = profile.model_dump()
        for knob, move in zip(self._knobs, moves, strict=True):
            if abs(move) > _NUDGE:
                table = content[knob.table]
                if knob.group:
                    # An engine's first factors start from those that it borrowed.
                    table = table.setdefault(knob.group, dict(table.get(self._lender(knob), {})))
                table[knob.name] = float(f"{table.get(knob.name, 1.0) * math.exp(move):.4g}")
        return Profile.model_validate(content)

    def _lender(self, knob: _Knob) -> str | None:
        return find_engine(knob.group).borrows if knob.table == "engines" else None

    def solve(self, uses: Callable[[Forecast], bool], rounds: int, slopes: bool) -> Array:
        """Gauss-Newton steps from the last fit. Without `slopes`, its derivatives are reused."""
        rows = [index for index, target in enumerate(self.targets) if uses(target.forecast)]
        targets, moves = [self.targets[row] for row in rows], self.fitted
        if not rows:
            return np.zeros_like(moves)
        for _ in range(rounds):
            profile = self.apply(self._start, moves)
            errors = _errors(targets, profile)
            if slopes:
                self._slopes[rows] = self._derivatives(targets, profile, errors) * self._reach[rows]
            before, moves = moves, self._step(targets, errors, self._slopes[rows], moves)
            if np.abs(self._slopes[rows] @ (moves - before)).max() < _SETTLED:
                break
        return moves

    def _derivatives(self, targets: list[_Target], profile: Profile, errors: Array) -> Array:
        """A factor has the derivative of its constant, so only those are nudged."""
        by_name = {}
        for name in dict.fromkeys(knob.name for knob in self._knobs):
            shared = profile.shared | {name: profile.shared[name] * math.exp(-_NUDGE)}
            nudged = profile.model_copy(update={"shared": shared})
            by_name[name] = (errors - _errors(targets, nudged)) / _NUDGE
        return np.stack([by_name[knob.name] for knob in self._knobs], axis=1)

    def _step(self, targets: list[_Target], errors: Array, slopes: Array, moves: Array) -> Array:
        kinds = [(target.forecast.run.measured.source, target.side) for target in targets]
        counts, sides = Counter(kinds), np.array([target.side for target in targets])
        weights = np.array([min(1, _INDEPENDENT_RUNS / counts[kind]) ** 0.5 for kind in kinds])
        spreads = np.array([knob.spread for knob in self._knobs])

        def residuals(tried: Array) -> Array:
            scaled = (errors + slopes @ (tried - moves)) / _NOISE
            scaled = np.where(scaled * sides < 0, 0.0, scaled)
            robust = scaled * np.sqrt(2 / (np.sqrt(1 + scaled**2) + 1))
            return np.concatenate([weights * robust, tried / spreads])

        room = [
            -math.log(self._start.shared[k.name] or 1)
            if k.table == "shared" and is_share(k.name)
            else np.inf
            for k in self._knobs
        ]
        upper = np.maximum(moves, np.minimum(moves + _LONGEST_STEP, room))
        found: Array = least_squares(
            residuals, moves, bounds=(moves - _LONGEST_STEP, upper), x_scale=spreads
        ).x
        return found


_TABLES = {
    "spread": "shared",
    "age": "per_year_of_age",
    "engine": "engines",
    "generation": "generations",
}


def _errors(targets: Sequence[_Target], profile: Profile) -> Array:
    return np.array([target.log_error(target.forecast.under(profile)) for target in targets])


class Fit:
    """A fit to all the runs, from which those to parts of them follow quickly."""

    def __init__(self, forecasts: Sequence[Forecast], start: Profile) -> None:
        self._start = start
        self._parts = [_Part(_priors()[name], aim(forecasts), start) for name, aim in _AIMS.items()]

    def improve(self, forecasts: Sequence[Forecast]) -> None:
        """`forecasts` are of the same runs, in the same order, perhaps under other plans."""
        for part, aim in zip(self._parts, _AIMS.values(), strict=True):
            part.targets = aim(forecasts)
            part.fitted = part.solve(lambda _: True, rounds=3, slopes=True)

    @property
    def profile(self) -> Profile:
        return self._applied([part.fitted for part in self._parts])

    def only(self, uses: Callable[[Forecast], bool]) -> Profile:
        """The profile that the runs which `uses` accepts would give alone."""
        # With many runs, the whole fit's derivatives serve a part of them as well, and save hours.
        few = max(len(part.targets) for part in self._parts) <= _FEW_RUNS
        return self._applied([part.solve(uses, 8 if few else 3, few) for part in self._parts])

    def _applied(self, moves: Sequence[Array]) -> Profile:
        profile = self._start
        for part, each in zip(self._parts, moves, strict=True):
            profile = part.apply(profile, each)
        return profile
