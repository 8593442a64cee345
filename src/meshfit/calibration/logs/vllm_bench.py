"""The results of `vllm bench serve`, as it prints them and as it saves them."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from meshfit.calibration.logs.given import Given
from meshfit.calibration.rows import Logged
from meshfit.calibration.serving.runs import COLUMNS, ServingRun
from meshfit.errors import MeshfitError
from meshfit.serving.plan_file import load_serving_plan
from meshfit.units import plural

TITLE = "Serving Benchmark Result"
# The saved result's keys, by the printed labels.
_KEYS = {
    "Successful requests": "completed",
    "Failed requests": "failed",
    "Maximum request concurrency": "max_concurrency",
    "Request rate configured (RPS)": "request_rate",
    "Benchmark duration (s)": "duration",
    "Total input tokens": "total_input_tokens",
    "Total generated tokens": "total_output_tokens",
    "Mean TTFT (ms)": "mean_ttft_ms",
    "Mean TPOT (ms)": "mean_tpot_ms",
    "Drafts": "spec_decode_num_drafts",
    "Draft tokens": "spec_decode_draft_tokens",
    "Accepted tokens": "spec_decode_accepted_tokens",
}
_LABELS = {key: label for label, key in _KEYS.items()}
_NEEDED = ("completed", "duration", "total_input_tokens", "total_output_tokens")
# Older releases print these only before the run.
_BEFORE = {"Traffic request rate": "request_rate", "Maximum request concurrency": "max_concurrency"}
# Below this share of the asked rate, it was the limit on clients that set the pace.
_HELD_BACK = 0.9


def is_result(content: Mapping[str, Any]) -> bool:
    return "completed" in content and "total_output_tokens" in content


def read_text(text: str, path: Path, given: Given) -> list[ServingRun]:
    parts, results = text.split(TITLE), []
    for before, block in zip(parts, parts[1:], strict=False):  # noqa: RUF007
        models = re.findall(r"\bmodel='([^']+)'", before)
        found: dict[str, Any] = {"model_id": models[-1]} if models else {}
        block = block.partition("=" * 40)[0]
        before = before.rpartition("=" * 40)[2]
        for labels, lines in (_BEFORE, before), (_KEYS, block):
            for label, key in labels.items():
                if number := re.search(rf"{re.escape(label)}:[^\S\n]*(inf|\d[\d.]*)", lines):
                    found[key] = number[1]
        results.append(found)
    return read_json(results, path, given)


def read_json(results: Sequence[Mapping[str, Any]], path: Path, given: Given) -> list[ServingRun]:
    return [
        _run(result, f"{path}{f', result {number}' * (len(results) > 1)}", path, given)
        for number, result in enumerate(results, 1)
    ]


def _run(result: Mapping[str, Any], where: str, path: Path, given: Given) -> ServingRun:
    numbers = {key: number for key in _KEYS.values() if (number := _number(result.get(key)))}
    if lacking := [key for key in _NEEDED if key not in numbers]:
        raise MeshfitError(
            f"{where} has no {_LABELS[lacking[0]].lower()} above 0. Give the whole result of a run "
            "in which requests completed."
        )
    completed, duration_s, input_tokens, output_tokens = (numbers[key] for key in _NEEDED)
    rate, clients = numbers.get("request_rate"), numbers.get("max_concurrency")
    paced = rate and not (clients and completed / duration_s < _HELD_BACK * rate)
    plan = load_serving_plan(given.plan) if given.plan else None
    said = {
        "model": result.get("model_id"),
        "engine": plan and plan.service.engine,
        "load": "open" if paced else "closed" if clients else "offline",
        "request_rate": rate if paced else None,
        "concurrency": None if paced else clients,
        "requests": round(completed),
        "input_tokens": input_tokens / completed,
        "output_tokens": output_tokens / completed,
        **_speculation(numbers),
    }
    measured = {
        "ttft_ms": numbers.get("mean_ttft_ms"),
        "tpot_ms": numbers.get("mean_tpot_ms"),
        # Under an open load it follows the draw of the arrivals, which the result does not keep.
        "output_tokens_per_s": None if paced else output_tokens / duration_s,
    }
    failed = round(numbers.get("failed", 0))
    warnings = [f"{plural(failed, 'request')} failed, and the figures lack those."] * bool(failed)
    if plan and (ran := said["model"]) and _short(ran) != _short(plan.service.model.name):
        warnings.append(f"it names {ran}, and is taken as the plan's {plan.service.model.name}.")
    return given.run(where, path, COLUMNS, said, measured, Logged(plan=plan), warnings)


def _short(model: object) -> str:
    return Path(str(model)).name.lower().removesuffix("-instruct")


def _number(value: object) -> float | None:
    """None for what is absent, 0 or unlimited."""
    try:
        number = float(str(value))
    except ValueError:
        return None
    return number if 0 < number < math.inf else None


def _speculation(numbers: Mapping[str, float]) -> dict[str, float]:
    """The chance for each token that gives a draft as many accepted tokens as were counted."""
    if not (drafts := numbers.get("spec_decode_num_drafts")):
        return {}
    tokens = max(1, round(numbers.get("spec_decode_draft_tokens", 0) / drafts))
    accepted, low, high = numbers.get("spec_decode_accepted_tokens", 0) / drafts, 0.0, 0.999
    while high - low > 1e-6:
        chance = (low + high) / 2
        expected = chance * (1 - chance**tokens) / (1 - chance)
        low, high = (chance, high) if expected < accepted else (low, chance)
    return {"draft_tokens": tokens, "acceptance": low}
