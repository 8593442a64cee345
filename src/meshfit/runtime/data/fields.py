"""Reads single values of a row, in the forms that JSON, CSV and pandas give them."""

import json
import math
from typing import Any

from meshfit.errors import MeshfitError


def is_missing(value: Any) -> bool:
    """Whether a field has no value. pandas writes NaN where JSON has null."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def has_value(row: dict[str, Any], key: str) -> bool:
    return row.get(key) not in (None, "", [], {})


def parse_json(value: Any, field: str) -> Any:
    """Returns the value that a JSON string holds. Any other value is returned as it is."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (json.JSONDecodeError, RecursionError) as error:
        raise MeshfitError(
            f"{field} is the text {value!r:.60}, which is not valid JSON. Write it as JSON."
        ) from error


def read_switch(value: Any, field: str) -> bool:
    """Reads 0 or 1, in the spellings that JSON and spreadsheets have for them."""
    spelling = str(value).strip().lower()
    if spelling not in ("0", "0.0", "false", "1", "1.0", "true"):
        raise MeshfitError(
            f"{field} is {value!r:.40}, but every labelled token has the same weight. Use 0 or 1."
        )
    return spelling in ("1", "1.0", "true")
