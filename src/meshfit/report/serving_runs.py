"""A serving run's prediction beside its measurement."""

from typing import Any

from meshfit.calibration.serving.forecast import ERRORS, Forecast

SCORE_HEADERS = ("first\ntoken", "time a\ntoken", "tokens\na second", "energy", "good\nrefused")
_HEADERS = {"ttft_ms": "TTFT ms", "tpot_ms": "TPOT ms", "output_tokens_per_s": "tokens/s"}


def fields(found: Forecast) -> dict[str, Any]:
    compared: dict[str, float] = {}
    for figure, name in ERRORS.items():
        if (error := found.error(figure)) is not None:
            compared |= {f"measured_{figure}": getattr(found.run.measured, figure), name: error}
    return found.figures | {"kv_cache_tokens": found.bench.replica.cache.tokens} | compared


def figures(found: Forecast) -> list[tuple[str, float | None, float | None]]:
    measured = found.run.measured
    return [(name, found.figures[key], getattr(measured, key)) for key, name in _HEADERS.items()]
