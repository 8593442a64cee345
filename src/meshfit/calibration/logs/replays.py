"""A file from `meshfit replay` as a run."""

import statistics
from pathlib import Path
from typing import Any

from meshfit.calibration.logs.given import Given
from meshfit.calibration.rows import Logged
from meshfit.calibration.serving.runs import COLUMNS, ServingRun
from meshfit.errors import MeshfitError
from meshfit.serving.plan_file import load_serving_plan
from meshfit.serving.replay.record import parse_replay
from meshfit.units import plural

# A fit simulates them about a hundred times, and more would tell it nothing new.
_MOST_REQUESTS = 2000


def read(content: dict[str, Any], path: Path, given: Given) -> ServingRun:
    replay, warnings = parse_replay(content, str(path)), []
    if len(replay.exchanges) > _MOST_REQUESTS:
        replay = replay.replace(exchanges=replay.exchanges[:_MOST_REQUESTS])
        warnings.append(f"only its first {_MOST_REQUESTS:,} requests are used.")
    outcome = replay.outcome
    if not outcome.completed:
        raise MeshfitError(f"{path} has no request that completed. Replay again.")
    if failed := outcome.rejected:
        warnings.append(
            f"{plural(failed, 'request')} did not complete. The load that those put on the server "
            "is unknown, and is taken as none."
        )
    plan = load_serving_plan(given.plan) if given.plan else replay.plan
    if plan and not given.plan and "device" in given.cells:
        warnings.append("--device replaces the plan that it holds, with all of its settings.")
        plan = None
    said = {
        "model": replay.model,
        "engine": plan and plan.service.engine,
        "load": "open",
        "request_rate": outcome.completed / max(outcome.duration_s, 1e-3),
        "requests": outcome.completed,
        "input_tokens": outcome.input_tokens / outcome.completed,
        "output_tokens": outcome.output_tokens / outcome.completed,
    }
    tpot_s = [each for each in outcome.tpot_s if each]
    measured = {
        "ttft_ms": 1e3 * statistics.fmean(outcome.ttft_s),
        "tpot_ms": 1e3 * statistics.fmean(tpot_s) if tpot_s else None,
        "output_tokens_per_s": outcome.output_tokens_per_s,
    }
    logged = Logged(plan=plan, replay=replay)
    return given.run(str(path), path, COLUMNS, said, measured, logged, warnings)
