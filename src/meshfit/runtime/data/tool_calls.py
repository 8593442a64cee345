"""Reads tools and their calls, and writes them in the forms that particular templates demand."""

import hashlib
import json
from collections import deque
from collections.abc import Sequence
from typing import Any

from meshfit.errors import MeshfitError
from meshfit.runtime.data.fields import parse_json

Json = dict[str, Any]

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_OTHER_CALL_KEYS = {"name", "id", "type", "index", *_ARGUMENT_KEYS}
_SHORT_ID_CHARS = 9


def read_tools(value: Any, field: str) -> list[Json] | None:
    """Returns the tools' schemas, or None if there are none."""
    tools = parse_json(value, field) if value else None
    if not tools:
        return None
    tools = [parse_json(tool, field) for tool in tools] if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise MeshfitError(f"{field} must be a list of JSON schemas, not {value!r:.60}.")
    return [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools]


def read_calls(value: Any, field: str) -> list[Json]:
    """Returns a turn's calls in OpenAI's form, with their arguments as objects."""
    calls = parse_json(value, field) or []
    return [_read_call(call, field) for call in (calls if isinstance(calls, list) else [calls])]


def undo_padding(messages: Sequence[Json], tools: list[Json]) -> list[Json]:
    """Undoes what a passage through Arrow does to calls, and returns the tools without padding.

    Arrow gives every schema the parameters of all the others, as nulls, and every call their
    arguments. It also turns whole numbers into floats. `Dataset.to_json` keeps all of that.
    """
    functions = [tool.get("function", tool) for tool in tools]
    schemas = {str(f.get("name")): f.get("parameters") for f in functions if isinstance(f, dict)}
    for called in (call["function"] for m in messages for call in m.get("tool_calls", ())):
        called["arguments"] = _as_declared(called["arguments"], schemas.get(called["name"]))
    return [_without_nulls(tool) for tool in tools]


def with_arguments_as_json(message: Json) -> Json:
    def written(function: Json) -> Json:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": written(call["function"])} for call in message["tool_calls"]]
    return message | {"tool_calls": calls}


def with_short_call_ids(messages: Sequence[Json]) -> list[Json]:
    """Gives every call, and its result, the nine letters and digits that Mistral demands."""
    changed, unanswered = [], deque[str]()
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            given = [call.get("id") or f"{index} {n} {call}" for n, call in enumerate(calls)]
            unanswered = deque(map(_short_id, given))
            calls = [call | {"id": short} for call, short in zip(calls, unanswered, strict=True)]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            next_call = unanswered.popleft() if unanswered else ""
            message = message | {"tool_call_id": _short_id(message.get("tool_call_id", next_call))}
        changed.append(message)
    return changed


def _short_id(given: object) -> str:
    text = str(given)
    is_valid = len(text) == _SHORT_ID_CHARS and text.isalnum()
    return text if is_valid else hashlib.sha256(text.encode()).hexdigest()[:_SHORT_ID_CHARS]


def _read_call(value: Any, field: str) -> Json:
    call = parse_json(value, field)
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise MeshfitError(f"{field} must give each function's name and arguments.")
    given: Any = next((function[key] for key in _ARGUMENT_KEYS if function.get(key)), {})
    if not given and (others := [k for k in function.keys() - _OTHER_CALL_KEYS if function[k]]):
        raise MeshfitError(f"{field} has {min(others)} and no arguments. Rename it to arguments.")
    arguments = parse_json(given, f"{field}: arguments")
    if not isinstance(arguments, dict):
        raise MeshfitError(f"{field}: arguments must be a JSON object, not {given!r:.40}.")
    identifier = {"id": str(call["id"])} if call.get("id") else {}
    called = {"name": function["name"], "arguments": arguments}
    return {**identifier, "type": "function", "function": called}


def _as_declared(value: Any, schema: Any) -> Any:
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [_as_declared(item, schema.get("items")) for item in value]
    if isinstance(value, dict) and isinstance(declared := schema.get("properties"), dict):
        return {
            key: _as_declared(item, declared.get(key))
            for key, item in value.items()
            if item is not None or declared.get(key, {}) is not None
        }
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and schema.get("type") == "integer" else value


def _without_nulls(schema: Any) -> Any:
    """A null means something in a JSON schema only as a default, a constant or an enum's item."""
    if isinstance(schema, list):
        return [_without_nulls(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = (key for key, item in schema.items() if item is not None or key in ("default", "const"))
    return {key: _without_nulls(schema[key]) for key in kept}
