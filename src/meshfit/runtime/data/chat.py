"""Renders a conversation with the model's chat template, and finds the assistant's turns in it."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from meshfit.errors import MeshfitError, did_you_mean, nearest

_ROLES = ("system", "developer", "user", "assistant", "tool")

Message = dict[str, Any]
Span = tuple[int, int]


def check_messages(messages: object, field: str) -> list[Message]:
    if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
        raise MeshfitError(f"{field} must be a list of objects, each with a role and a content.")
    checked = []
    for index, message in enumerate(messages):
        # Parquet gives every message the keys of all the others, as nulls.
        message = {key: value for key, value in message.items() if value is not None}
        role, content = message.get("role"), message.get("content")
        if role not in _ROLES:
            hint = did_you_mean(nearest(str(role), _ROLES)) or f" Use {', '.join(_ROLES)}."
            raise MeshfitError(f"{field}[{index}].role is {role!r}.{hint}")
        if isinstance(content, list) and all(_is_text_part(part) for part in content):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str) and not (content is None and "tool_calls" in message):
            raise MeshfitError(f"{field}[{index}].content must be text, not {content!r:.40}.")
        checked.append(message | {"content": content or ""})
    return checked


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def render_chat(
    tokenizer: Any, messages: Sequence[Message], tools: object, first_labelled: int = 0
) -> tuple[str, list[Span]]:
    """The text, and the characters of each assistant turn from `first_labelled` on.

    A turn runs from the end of the generation prompt through its end-of-turn token: what the
    model has to produce.
    """
    if not tokenizer.chat_template:
        raise MeshfitError(
            "this row is a chat, but the tokenizer has no chat template. Name one that has with "
            "--tokenizer, such as the model's instruct version, or use prompt and completion."
        )

    def render(count: int, prompt: bool = False) -> str:
        try:
            text: str = tokenizer.apply_chat_template(
                list(messages[:count]), tools=tools, tokenize=False, add_generation_prompt=prompt
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise MeshfitError(f"the chat template refuses this row: {error}") from error
        return text

    whole = render(len(messages))
    spans: list[Span] = []
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or index < first_labelled:
            continue
        before, through = render(index, prompt=True) if index else "", render(index + 1)
        if index and whole.startswith(before) and whole.startswith(through):
            spans.append((len(before), len(through)))
        else:
            spans.append(_by_content(whole, before, through, message["content"], index))
    return whole, spans


def _by_content(whole: str, before: str, through: str, content: str, index: int) -> Span:
    """For templates that write a turn differently once another follows, as reasoning models' do.

    They drop the turn's thoughts, so its longest ending that `whole` still has is looked for.
    """
    start = _shared_start(whole, before)
    content = content.strip()
    for kept in (content, content.rpartition("</think>")[2].strip()):
        found, closing = whole.find(kept, start), through.rpartition(kept or "\0")[2]
        if kept and found >= 0:
            stop = found + len(kept)
            return found, stop + _shared_start(whole[stop:], closing)
    raise MeshfitError(
        f"the chat template rewrites messages[{index}], so its tokens cannot be found. Give this "
        "row as prompt and completion."
    )


def _shared_start(first: str, second: str) -> int:
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
