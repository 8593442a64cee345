"""Reads a chat's messages, in the forms of transformers, OpenAI and ShareGPT."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from meshfit.errors import MeshfitError, did_you_mean, nearest
from meshfit.runtime.data.fields import is_missing, parse_json, read_switch
from meshfit.runtime.data.tool_calls import read_calls

Message = dict[str, Any]

# Templates read a turn's reasoning under one of these names, so a message gets all three.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# The keys of a message that are understood here, whether or not the template reads them.
STANDARD_KEYS = frozenset({"role", "content", "tool_calls", "tool_call_id", *REASONING_KEYS})

_ROLES = ("system", "developer", "user", "assistant", "tool", "environment")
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
    if calls and (calls := read_calls(calls, f"{field}.tool_calls")):
        if role != "assistant":
            raise MeshfitError(f"{field} has tool_calls, which only an assistant can make.")
        message["tool_calls"] = calls

    reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), "")
    may_be_empty = calls or reasoning or "function_calls" in message  # OLMo's key for calls.
    content, thinking = _read_content(
        message.get("content", "" if may_be_empty else None), role, field
    )
    reasoning = reasoning or thinking
    for name, text in (("content", content), ("reasoning_content", reasoning)):
        if not isinstance(text, str):
            raise MeshfitError(f"{field}.{name} must be text, not {text!r:.40}.")
    kept = {key: item for key, item in message.items() if key not in _LABEL_KEYS}
    kept |= {"role": role, "content": content}
    return with_reasoning(kept, reasoning if reasoning.strip() else ""), labelled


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


def _read_content(content: Any, role: str, field: str) -> tuple[Any, str]:
    """Returns a content's text, and the reasoning that its parts hold."""
    is_parts = isinstance(content, list) and all(isinstance(part, dict) for part in content)
    if role == "tool" and not (is_parts and content and all(map(_is_text_part, content))):
        if isinstance(content, str | None):
            return content or "", ""
        return json.dumps(content, ensure_ascii=False, default=str), ""
    if not is_parts:
        return content, ""
    text, reasoning = list[str](), list[str]()
    for part in content:
        kind = part.get("type") or "text"
        words = part.get("text") if part.get("thinking") is None else part["thinking"]
        if kind in ("tool_use", "tool_result"):
            raise MeshfitError(
                f"{field}.content has a part of type {kind}. Give a call in the turn's tool_calls, "
                "and its result as a message with the role tool."
            )
        if not isinstance(words, str):
            raise MeshfitError(
                f"{field}.content has a part of type {kind} with no text, and meshfit trains on "
                "text alone. Remove the part."
            )
        given = {key: item for key, item in part.items() if item is not None}
        if role == "assistant" and not _is_labelled(given, role, f"{field}.content"):
            raise MeshfitError(
                f"{field}.content has a part that is not to be trained, but a turn is trained "
                "whole. Give the weight to the turn instead."
            )
        (reasoning if kind in ("thinking", "reasoning") else text).append(words)
    return "".join(text), "".join(reasoning)


def _is_text_part(part: dict[str, Any]) -> bool:
    return part.get("type") == "text" and "text" in part
