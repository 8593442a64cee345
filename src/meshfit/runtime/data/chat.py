"""Renders each assistant turn of a chat as a prompt and the completion that follows it.

The prompt is always the template's own rendering of the earlier messages with its generation
prompt, which is what a server sends to the model. The completion is what the model must then
generate, up to and including the stop token.
"""

import itertools
from typing import NamedTuple

from meshfit.errors import MeshfitError
from meshfit.runtime.data.messages import Chat, Message, with_reasoning
from meshfit.runtime.data.template import (
    ANSWER,
    OTHER_TEMPLATE,
    QUESTION,
    ChatTemplate,
    ReasoningTags,
    marker,
)

Tools = list[object] | None


class RenderedTurn(NamedTuple):
    """The text that the model is given, and the text that it must generate."""

    prompt: str
    completion: str


def render_chat(template: ChatTemplate, chat: Chat) -> list[list[RenderedTurn]]:
    """Returns the chat's samples, in which each prompt continues the text before it.

    A turn starts a new sample if the template has dropped or rewritten any of that text.
    """
    samples: list[list[RenderedTurn]] = []
    history: list[Message] = []
    text = ""
    end = max((index + 1 for index, labelled in enumerate(chat.labelled) if labelled), default=0)
    for message, labelled in zip(chat.messages[:end], chat.labelled, strict=False):
        if labelled:
            (prompt, completion), message = _render_turn(template, history, message, chat.tools)
            _check_answer_is_whole(template, message, completion, len(history))
            if samples and prompt.startswith(text):
                samples[-1].append(RenderedTurn(prompt[len(text) :], completion))
            else:
                samples.append([RenderedTurn(prompt, completion)])
            text = prompt + completion
        elif message["role"] == "assistant":
            _check_written(template, [*history, _split_reasoning(template, message)[1]], chat.tools)
        history.append(message)
    return samples


def _render_turn(
    template: ChatTemplate, history: list[Message], message: Message, tools: Tools
) -> tuple[RenderedTurn, Message]:
    """Also returns the message in the form that the template wrote, for the later prompts."""
    if not history:
        (_, completion), message = _render_turn(template, [QUESTION], message, tools)
        return RenderedTurn(_opening_prompt(template, tools), completion), message

    reasoning, answer = _split_reasoning(template, message)
    if answer != message:
        in_field = with_reasoning(answer, reasoning)
        for mode in dict.fromkeys((template, template.thinking if reasoning else template)):
            for form in (in_field,) if "reasoning_content" in message else (message, in_field):
                turn, follows_prompt = _after_generation_prompt(mode, history, form, tools)
                omissions = mode.omissions([*history, form], bool(tools))
                if follows_prompt and not omissions.lost and not omissions.repeats_reasoning_tags:
                    return _completed(mode, turn, form), form

    mode = template.thinking if reasoning else template
    turn, _ = _after_generation_prompt(mode, history, answer, tools)
    _check_written(mode, [*history, answer], tools)
    if reasoning:
        turn = _with_reasoning_restored(turn, reasoning, mode.reasoning_tags, len(history))
    return _completed(mode, turn, answer), message


def _split_reasoning(template: ChatTemplate, message: Message) -> tuple[str, Message]:
    """Returns a turn's reasoning, from its field or its content, and the turn without it."""
    given, answer = message.get("reasoning_content"), with_reasoning(message, "")
    if tags := template.reasoning_tags:
        before, found, after = message["content"].partition(tags.closing.strip())
        inline = before.lstrip().removeprefix(tags.opening.strip()).strip()
        # Some data has the reasoning in both places.
        if found and (not given or given.strip() == inline):
            return given or inline, answer | {"content": after.lstrip("\n")}
    return given or "", answer


def _after_generation_prompt(
    template: ChatTemplate, history: list[Message], message: Message, tools: Tools
) -> tuple[RenderedTurn, bool]:
    """Returns the turn, and whether the template writes it after the whole generation prompt.

    It does not if that prompt ends in text which a finished turn lacks, as a rule a reasoning
    tag. The completion is then what the finished turn has after the header that the two share.
    """
    prompt = template.render(history, tools, prompt=True)
    whole = template.render([*history, message], tools)
    if whole.startswith(prompt):
        return RenderedTurn(prompt, whole[len(prompt) :]), True
    # The two may differ in the earlier messages as well, so only their ends are compared.
    end = marker("EndOfHistory")
    marked = [*history[:-1], history[-1] | {"content": end}]
    if history[-1]["role"] == "assistant":  # Its ending may differ between the two as well.
        marked = [*history, QUESTION | {"content": end}]
    _, is_in_prompt, prompt_tail = template.render(marked, tools, prompt=True).rpartition(end)
    _, is_in_whole, turn_tail = template.render([*marked, message], tools).rpartition(end)
    if not (is_in_prompt and is_in_whole):
        raise MeshfitError(
            f"the chat template leaves out messages[{len(history) - 1}]. Change the row, or "
            f"{OTHER_TEMPLATE}."
        )
    pairs = zip(template.units(prompt_tail), template.units(turn_tail), strict=False)
    header = "".join(unit for unit, _ in itertools.takewhile(lambda p: p[0] == p[1], pairs))
    return RenderedTurn(prompt, turn_tail[len(header) :]), header == prompt_tail


def _opening_prompt(template: ChatTemplate, tools: Tools) -> str:
    """Returns the generation prompt of an empty chat, which templates cannot render themselves."""
    _check_written(template, [ANSWER], tools)
    opening = template.render([ANSWER], tools).partition(ANSWER["content"])[0]
    question, prompt = (template.render([QUESTION], tools, prompt) for prompt in (False, True))
    if prompt == question or not prompt.startswith(question):
        return opening
    generation_prompt = prompt[len(question) :]
    return opening.rsplit(template.units(generation_prompt)[0], 1)[0] + generation_prompt


def _with_reasoning_restored(
    turn: RenderedTurn, reasoning: str, tags: ReasoningTags | None, index: int
) -> RenderedTurn:
    """Puts back the reasoning that a template removes, even from the last turn."""
    if tags is None:
        raise MeshfitError(
            f"messages[{index}] has reasoning, and the chat template has no place for it. Put it "
            "in the content, leave it out with --columns ignore=reasoning_content, or "
            f"{OTHER_TEMPLATE}."
        )
    opening, closing = (tag.strip() for tag in tags)
    if turn.prompt.rstrip().endswith(closing):
        raise MeshfitError(
            f"messages[{index}] has reasoning, but the generation prompt turns reasoning off. "
            f"Turn it on in chat_template_kwargs, remove the reasoning, or {OTHER_TEMPLATE}."
        )
    answer = turn.completion.lstrip().removeprefix(opening).lstrip()
    rest = answer if answer.startswith(closing) else tags.closing + turn.completion
    start = "" if turn.prompt.rstrip().endswith(opening) else tags.opening
    return RenderedTurn(turn.prompt, start + reasoning.strip() + rest)


def _completed(template: ChatTemplate, turn: RenderedTurn, message: Message) -> RenderedTurn:
    """Closes any reasoning that the prompt has opened, and ends the turn at its stop token."""
    (prompt, completion), tags = turn, template.reasoning_tags
    is_open = tags and prompt.rstrip().endswith(tags.opening.strip())
    if tags and is_open and tags.closing.strip() not in completion:
        completion = tags.closing + completion
    return RenderedTurn(prompt, template.ending_in_stop_token(completion, "tool_calls" in message))


def _check_written(template: ChatTemplate, messages: list[Message], tools: Tools) -> None:
    """Refuses a turn if the template would silently leave out part of it or of its prompt."""
    for index, field in template.omissions(messages, bool(tools)).lost:
        role = messages[index]["role"]
        if field == "tool_calls":
            what, fix = "cannot write the tool calls of", "Remove the rows that call tools"
        elif role == "assistant" and "tool_calls" in messages[index]:
            what, fix = "cannot write text beside the tool calls of", "Remove that text"
        elif role in ("system", "developer"):
            what, fix = f"leaves out the {role} prompt in", "Move its text into a user's message"
        else:
            what, fix = f"leaves out the {role}'s {field} in", "Change the row"
        raise MeshfitError(
            f"the chat template {what} messages[{index}]. {fix}, or {OTHER_TEMPLATE}."
        )


def _check_answer_is_whole(
    template: ChatTemplate, message: Message, completion: str, index: int
) -> None:
    """Refuses an answer whose own text the template takes for reasoning tags."""
    answer = _split_reasoning(template, message)[1]["content"].strip()
    tags = template.reasoning_tags
    if tags and answer.startswith(tags.opening.strip()) and tags.closing.strip() not in answer:
        raise MeshfitError(
            f"messages[{index}] opens its reasoning and never closes it, so it seems to have been "
            f"cut short. Remove the row, or add {tags.closing.strip()} and the answer."
        )
    # A template may add to the text, as by escaping it, but every character must remain.
    written = iter(completion)
    if answer not in completion and not all(c in written for c in answer if not c.isspace()):
        raise MeshfitError(
            f"the chat template removes part of the answer in messages[{index}], as a rule "
            f"because it spells one of the template's tags. Change the row, or {OTHER_TEMPLATE}."
        )
