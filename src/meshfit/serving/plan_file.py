"""The serving plan's file."""

from pathlib import Path

from meshfit.plan_files import read_plan, write_plan
from meshfit.serving.plan import ServingPlan


def save_serving_plan(plan: ServingPlan, prediction: dict[str, object], path: str | Path) -> None:
    write_plan(Path(path), "serving", plan, prediction)


def load_serving_plan(path: str | Path) -> ServingPlan:
    return ServingPlan.parse(read_plan(Path(path), "serving"), str(path))
