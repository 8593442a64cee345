"""The plan file: a whole plan, with the model's dimensions and the cluster, as JSON."""

import json
import re
from pathlib import Path

from meshfit.errors import MeshfitError
from meshfit.files import read_json, write_text
from meshfit.training import features
from meshfit.training.plan import Plan
from meshfit.training.price.prediction import Prediction
from meshfit.values import without_format

FORMAT = 1
_KIND = "training"
# A list of numbers that `json` has spread over lines. A string holds no raw line break.
_SPREAD_NUMBERS = re.compile(r"\[\n[-+\d.e,\s]+\]")


def save_plan(prediction: Prediction, path: str | Path) -> None:
    """Writes the plan with what was predicted of it, which is for readers only."""
    content = {
        "format": FORMAT,
        "kind": _KIND,
        "prediction": prediction.as_json(),
        **prediction.plan.model_dump(mode="json"),
    }
    text = json.dumps(content, indent=2)
    write_text(Path(path), _SPREAD_NUMBERS.sub(lambda m: json.dumps(json.loads(m[0])), text) + "\n")


def load_plan(path: str | Path) -> Plan:
    content = without_format(read_json(Path(path)), FORMAT, str(path))
    if content.pop("kind", None) != _KIND:
        raise MeshfitError(f"{path} is not a training plan. Make one with `meshfit plan train -o`.")
    content.pop("prediction", None)
    plan = Plan.parse(content, str(path))
    features.check_priced(plan, str(path))
    return plan
