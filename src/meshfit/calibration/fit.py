"""Fits a profile's constants to runs: robust least squares on logarithms, held by a prior."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from meshfit.calibration.forecast import F, Traits
from meshfit.cost.profile import BaseProfile, Errors, P, is_capped, own_key

Array = NDArray[np.float64]
Priors = dict[str, dict[str, Any]]  # By aim, and then by constant.
_LEAST_MOVE, _LONGEST_STEP, _SETTLED = 1e-4, 0.7, 0.01
_CEILING_GIVE = 0.003
_FEW_RUNS = 100
_NEWEST_YEAR = 2026
# The profile's table that each of a prior's spreads lets move.
_TABLES = {
    "spread": "shared",
    "age": "per_year_of_age",
    "engine": "engines",
    "generation": "generations",
    "own": "own",
}


def physical_profile(kind: type[P], priors: Priors) -> P:
    """What is believed before any run is seen."""
    named = {name: keys for part in priors.values() for name, keys in part.items()}
    return kind(
        year=_NEWEST_YEAR,
        errors=Errors(measured=0.5, unmeasured=0.5),
        shared={name: keys["value"] for name, keys in named.items()},
        per_year_of_age={name: keys["yearly"] for name, keys in named.items() if "yearly" in keys},
    )


class _Knob(NamedTuple):
    """A constant, or its factor for an age, an engine, a generation, or the one on the other."""

    name: str
    table: str
    group: str
    spread: float


class Target(NamedTuple, Generic[F]):
    forecast: F
    log_error: Callable[[F], float]
    # 0 for a measurement. For a verdict on memory, the sign of the errors that contradict it.
    side: int = 0
    figure: str = ""  # Where a run has several.
    # Errors below this count by their square, and larger ones by their size, as a median does.
    noise: float = 0.03
    # Those of one source share their quirks, so together they weigh at most as this many.
    independent: int = 8


class Aim(NamedTuple, Generic[F]):
    """Some constants, and what they are fitted to. They do not change other aims' errors."""

    priors: dict[str, Any]
    targets: Callable[[Sequence[F]], list[Target[F]]]
    nudge: float = 1e-4  # Of a constant's logarithm, to find a derivative.
    log_nudge: float = 1e-4  # The same, where all the runs are logs.


class _Part(Generic[F]):
    """The fit of one aim."""

    def __init__(self, aim: Aim[F], targets: list[Target[F]], start: BaseProfile) -> None:
        self.targets, self._start = targets, start
        traits = [target.forecast.traits for target in targets]
        self._lenders = {each.engine: each.lender for each in traits}
        groups = list(map(self._groups, traits))
        # A log tells of its engine on its hardware, and too little of any other.
        moved = {
            (table, group)
            for target, each in zip(targets, groups, strict=True)
            for table, (group, reach) in each.items()
            if reach and (table == "own") == bool(target.forecast.run.logged)
        }
        self._knobs = [
            _Knob(name, table, group, keys[key])
            for name, keys in aim.priors.items()
            for key, table in _TABLES.items()
            if key in keys
            for group in sorted(group for other, group in moved if other == table)
        ]
        # How far each target's constant moves for a unit of each knob.
        self._reach = np.array(
            [
                [(each[k.table][0] == k.group) * each[k.table][1] for k in self._knobs]
                for each in groups
            ]
        )
        self._slopes = np.zeros_like(self._reach, dtype=float)
        self._ceilings, self._headroom = self._limits(aim.priors)
        self.fitted = np.zeros(len(self._knobs))
        self.logs_only = all(knob.table == "own" for knob in self._knobs)
        self._nudge = aim.log_nudge if self.logs_only else aim.nudge

    def _groups(self, traits: Traits) -> dict[str, tuple[str, float]]:
        return {
            "shared": ("", 1),
            "per_year_of_age": ("", self._start.age(traits.year)),
            "engines": (traits.engine, traits.known_engine),
            "generations": (traits.generation, 1),
            "own": (own_key(traits.engine, traits.generation), 1),
        }

    def _limits(self, priors: dict[str, Any]) -> tuple[Array, Array]:
        """The sums of moves that a prior's `most` limits, and how large each may be.

        Past a ceiling a constant has no slope, and the fit would swing to and fro.
        """
        rows, room = [], []
        distinct = {target.forecast.traits: row for row, target in enumerate(self.targets)}
        for traits, row in distinct.items():
            values = self._start.uncapped(traits.engine, traits.year, traits.generation)
            capped = (name for name, keys in priors.items() if "most" in keys)
            for name in (name for name in capped if is_capped(name, traits.generation)):
                rows.append(self._reach[row] * [knob.name == name for knob in self._knobs])
                room.append(max(0.0, math.log(priors[name]["most"] / values[name])))
        return np.reshape(rows, (len(rows), len(self._knobs))), np.array(room)

    def apply(self, profile: P, moves: Array) -> P:
        """`moves` are logarithms of factors on the starting profile's values."""
        content = profile.model_dump()
        for knob, move in zip(self._knobs, moves, strict=True):
            if abs(move) > _LEAST_MOVE:
                table = content[knob.table]
                if knob.group:
                    # An engine's first factors start from those that it borrowed.
                    borrowed = table.get(self._lenders.get(knob.group), {})
                    table = table.setdefault(knob.group, dict(borrowed))
                table[knob.name] = float(f"{table.get(knob.name, 1.0) * math.exp(move):.4g}")
        return profile.model_validate(content)

    def solve(self, uses: Callable[[F], bool], rounds: int, slopes: bool) -> Array:
        """Gauss-Newton steps from the last fit. Without `slopes`, its derivatives are reused."""
        rows = [index for index, target in enumerate(self.targets) if uses(target.forecast)]
        targets, moves = [self.targets[row] for row in rows], self.fitted
        if not (rows and self._knobs):
            return np.zeros_like(moves)
        for number in range(rounds):
            profile = self.apply(self._start, moves)
            errors = _errors(targets, profile)
            if slopes:
                self._slopes[rows] = self._derivatives(targets, profile, errors) * self._reach[rows]
            if self.logs_only and number == 0 and not moves.any():
                # One of two overlapping costs would take the whole gap, and then hide the other.
                moves = _alike(errors, self._slopes[rows])
                continue
            before, moves = moves, self._step(targets, errors, self._slopes[rows], moves)
            if np.abs(self._slopes[rows] @ (moves - before)).max() < _SETTLED:
                break
        return moves

    def _derivatives(self, targets: list[Target[F]], profile: BaseProfile, errors: Array) -> Array:
        """A factor has the derivative of its constant, so only those are nudged."""

        def nudged(name: str, move: float) -> Array:
            shared = profile.shared | {name: profile.shared[name] * math.exp(move)}
            return _errors(targets, profile.model_copy(update={"shared": shared}))

        # A log's errors jump about. Measured from them, all its slopes would share those jumps.
        up, by_name = self._nudge * self.logs_only, {}
        for name in dict.fromkeys(knob.name for knob in self._knobs):
            above = nudged(name, up) if up else errors
            by_name[name] = (above - nudged(name, -self._nudge)) / (up + self._nudge)
        return np.stack([by_name[knob.name] for knob in self._knobs], axis=1)

    def _step(self, targets: list[Target[F]], errors: Array, slopes: Array, moves: Array) -> Array:
        kinds = [(t.forecast.run.measured.source, t.figure, t.side) for t in targets]
        counts, sides = Counter(kinds), np.array([target.side for target in targets])
        shares = (t.independent / counts[kind] for t, kind in zip(targets, kinds, strict=True))
        weights = np.sqrt([min(1, share) for share in shares])
        noises = np.array([target.noise for target in targets])
        spreads = np.array([knob.spread for knob in self._knobs])

        def residuals(tried: Array) -> Array:
            scaled = (errors + slopes @ (tried - moves)) / noises
            scaled = np.where(scaled * sides < 0, 0.0, scaled)
            robust = scaled * np.sqrt(2 / (np.sqrt(1 + scaled**2) + 1))
            beyond = np.maximum(0.0, self._ceilings @ tried - self._headroom) / _CEILING_GIVE
            return np.concatenate([weights * robust, tried / spreads, beyond])

        def jacobian(tried: Array) -> Array:
            scaled = (errors + slopes @ (tried - moves)) / noises
            root = np.sqrt(1 + scaled**2)
            gains = weights / noises * np.sqrt((root + 1) / 2) / root * (scaled * sides >= 0)
            pressed = (self._ceilings @ tried > self._headroom) / _CEILING_GIVE
            return np.vstack(
                [gains[:, None] * slopes, np.diag(1 / spreads), pressed[:, None] * self._ceilings]
            )

        room = [
            -math.log(self._start.shared[k.name] or 1)
            if k.table == "shared" and is_capped(k.name)
            else np.inf
            for k in self._knobs
        ]
        upper = np.maximum(moves, np.minimum(moves + _LONGEST_STEP, room))
        found: Array = least_squares(
            residuals, moves, jacobian, bounds=(moves - _LONGEST_STEP, upper), x_scale=spreads
        ).x
        return found


def _alike(errors: Array, slopes: Array) -> Array:
    """The moves that make every cost that matters larger, or smaller, by the median error."""
    means = slopes.mean(0)
    moves: Array = -np.median(errors) * np.sign(means) * (np.abs(means) > _SETTLED)
    return moves


def _errors(targets: Sequence[Target[F]], profile: BaseProfile) -> Array:
    forecasts = {id(target.forecast): target.forecast for target in targets}
    priced = {key: forecast.under(profile) for key, forecast in forecasts.items()}
    return np.array([target.log_error(priced[id(target.forecast)]) for target in targets])


class Fit(Generic[F, P]):
    """A fit to all the runs, from which those to parts of them follow quickly."""

    def __init__(self, forecasts: Sequence[F], start: P, aims: Sequence[Aim[F]]) -> None:
        self._start, self._aims = start, aims
        self._parts = [_Part(aim, aim.targets(forecasts), start) for aim in aims]

    def improve(self, forecasts: Sequence[F]) -> None:
        """`forecasts` are of the same runs, in the same order, perhaps under other plans."""
        for part, aim in zip(self._parts, self._aims, strict=True):
            part.targets = aim.targets(forecasts)
            part.fitted = part.solve(
                lambda _: True, rounds=12 if part.logs_only else 3, slopes=True
            )

    @property
    def profile(self) -> P:
        return self._applied([part.fitted for part in self._parts])

    def only(self, uses: Callable[[F], bool]) -> P:
        """The profile that the runs which `uses` accepts would give alone."""
        # With many runs, the whole fit's derivatives serve a part of them as well, and save hours.
        few = max(len(part.targets) for part in self._parts) <= _FEW_RUNS
        return self._applied([part.solve(uses, 8 if few else 3, few) for part in self._parts])

    def _applied(self, moves: Sequence[Array]) -> P:
        profile = self._start
        for part, each in zip(self._parts, moves, strict=True):
            profile = part.apply(profile, each)
        return profile
