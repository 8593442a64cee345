"""Reads a chat's messages and tools, in the forms of transformers, OpenAI and ShareGPT."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from meshfit.errors import MeshfitError, did_you_mean, nearest

Message = dict[str, Any]

# Templates read a turn's reasoning under one of these names, so a message gets all three.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# The keys of a message that are understood here, whether or not the template reads them.
STANDARD_KEYS = frozenset({"role", "content", "tool_calls", "tool_call_id", *REASONING_KEYS})

_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_ROLE_NAMES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("function", "function_response", "observation", "ipython"), "tool"),
}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
# The keys that say whether a turn is trained, each with the value that means that it is.
_LABEL_KEYS = {
    **dict.fromkeys(("weight", "train", "training", "trainable", "loss"), True),
    **dict.fromkeys(("loss_mask", "step_loss_mask", "loss_weight", "loss_scale"), True),
    "masked": False,
}
# These say what to train too, but in part of a turn or with a meaning that differs among tools.
_REFUSED_KEYS = ("train_detail", "training_detail", "mask", "label")


class Chat(NamedTuple):
    """A conversation as a chat template takes it."""

    messages: list[Message]
    labelled: list[bool]  # Whether each message is trained.
    tools: list[Any] | None
    variables: dict[str, Any]  # The template's other variables.


def is_missing(value: Any) -> bool:
    """Whether a field has no value. pandas writes NaN where JSON has null."""
    return value is None or (isinstance(value, float) and math.isnan(value))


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


def read_messages(
    value: Any, field: str, renamed: Mapping[str, str | None]
) -> list[tuple[Message, bool]]:
    """Returns each message, and whether it is trained.

    `renamed` gives the standard names of the user's own keys, or None for those to be ignored.
    """
    messages = parse_json(value, field)
    if not isinstance(messages, list):
        raise MeshfitError(f"{field} must be a list of objects, each with a role and a content.")
    return [_read_message(m, f"{field}[{index}]", renamed) for index, m in enumerate(messages)]


def read_tools(value: Any, field: str) -> list[Any] | None:
    """Returns the tools' schemas, or None if there are none."""
    tools = parse_json(value, field) if value else None
    if not tools:
        return None
    tools = [parse_json(tool, field) for tool in tools] if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise MeshfitError(f"{field} must be a list of JSON schemas, not {value!r:.60}.")
    return [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools]


def with_reasoning(message: Message, reasoning: str) -> Message:
    """Returns the message with this reasoning in place of its own."""
    others = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return others | dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else others


def _read_message(
    value: Any, field: str, renamed: Mapping[str, str | None]
) -> tuple[Message, bool]:
    given = parse_json(value, field)
    if not isinstance(given, dict):
        raise MeshfitError(f"{field} must be an object with a role and a content.")
    names = {**_SHAREGPT_KEYS, **renamed} if given.get("role") is None else renamed
    message = {
        name: item
        for key, item in given.items()
        if not is_missing(item) and (name := names.get(key, key)) is not None
    }
    spelling = str(message.get("role")).strip().lower()
    role = _OTHER_ROLE_NAMES.get(spelling, spelling)
    if role not in _ROLES:
        hint = did_you_mean(nearest(spelling, _ROLES)) or f" Use {', '.join(_ROLES)}."
        raise MeshfitError(f"{field}.role is {message.get('role')!r}.{hint}")
    labelled = _is_labelled(message, role, field)

    # ShareGPT writes calls as a role of their own, and OpenAI's older files as a single object.
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if spelling == "function_call":
        calls = message.pop("content", None)
    if calls and (calls := _read_calls(calls, f"{field}.tool_calls")):
        if role != "assistant":
            raise MeshfitError(f"{field} has tool_calls, which only an assistant can make.")
        message["tool_calls"] = calls

    reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), "")
    content: Any = message.get("content", "" if calls or reasoning else None)
    if _is_list_of_parts(content) and (role != "tool" or all("text" in p for p in content)):
        content, thinking = _join_parts(content, field)
        reasoning = reasoning or thinking
    elif role == "tool" and not isinstance(content, str | None):
        content = json.dumps(content, ensure_ascii=False, default=str)
    for name, text in (("content", content), ("reasoning_content", reasoning)):
        if not isinstance(text, str):
            raise MeshfitError(f"{field}.{name} must be text, not {text!r:.40}.")
    kept = {key: item for key, item in message.items() if key not in _LABEL_KEYS}
    return with_reasoning(
        kept | {"role": role, "content": content}, reasoning.strip() and reasoning
    ), labelled


def _is_labelled(message: Message, role: str, field: str) -> bool:
    if refused := [key for key in _REFUSED_KEYS if key in message]:
        raise MeshfitError(
            f"{field}.{refused[0]} says what to train in a way that meshfit does not read. Give "
            f"the turn a weight of 0 or 1 instead, or pass --columns ignore={refused[0]}."
        )
    said = {
        key: read_switch(message[key], f"{field}.{key}") == trained
        for key, trained in _LABEL_KEYS.items()
        if key in message
    }
    if role != "assistant" and (asking := [key for key, trained in said.items() if trained]):
        raise MeshfitError(
            f"{field}.{asking[0]} asks to train a {role} turn, but only the assistant's turns are "
            "trained. Remove the key from this turn, or give the row as text."
        )
    return role == "assistant" and all(said.values())


def _read_calls(value: Any, field: str) -> list[dict[str, Any]]:
    calls = parse_json(value, field)
    return [_read_call(call, field) for call in (calls if isinstance(calls, list) else [calls])]


def _read_call(value: Any, field: str) -> dict[str, Any]:
    call = parse_json(value, field)
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise MeshfitError(f"{field} must give each function's name and arguments.")
    given = function.get("arguments") or function.get("parameters") or function.get("args") or {}
    arguments = parse_json(given, f"{field}: arguments")
    if not isinstance(arguments, dict):
        raise MeshfitError(f"{field}: arguments must be a JSON object, not {given!r:.40}.")
    identifier = {"id": call["id"]} if call.get("id") else {}
    called = {"name": function["name"], "arguments": arguments}
    return {**identifier, "type": "function", "function": called}


def _is_list_of_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) for part in content)


def _join_parts(parts: list[dict[str, Any]], field: str) -> tuple[str, str]:
    """Returns the text and the reasoning that a content's parts hold."""
    text, reasoning = list[str](), list[str]()
    for part in parts:
        kind = part.get("type") or "text"
        words = part.get("text") if part.get("thinking") is None else part["thinking"]
        if not isinstance(words, str):
            raise MeshfitError(
                f"{field}.content has a part of type {kind} with no text, and meshfit trains on "
                "text alone. Remove the part."
            )
        (reasoning if kind in ("thinking", "reasoning") else text).append(words)
    return "".join(text), "".join(reasoning)
