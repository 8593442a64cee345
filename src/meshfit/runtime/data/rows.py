"""Recognises a row's format from its columns, and reads what is to be trained."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshfit.errors import MeshfitError, did_you_mean, nearest
from meshfit.runtime.data.corpus import IGNORED, Document
from meshfit.runtime.data.messages import (
    REASONING_KEYS,
    Chat,
    Message,
    is_missing,
    parse_json,
    read_messages,
    read_switch,
    read_tools,
    with_reasoning,
)
from meshfit.runtime.data.splits import split_named

# The columns that each format needs. A row has the first format whose columns it has.
_FORMATS = {
    "tokens": ("input_ids",),
    "chat": ("messages",),
    "completion": ("prompt", "completion"),
    "text": ("text",),
    "instruction": ("instruction", "output"),
}
_OTHER_NAMES = {
    "conversations": "messages",
    "conversation": "messages",
    "system_prompt": "system",
    "functions": "tools",
}
_LABEL_MASKS = (
    *("completion_mask", "assistant_masks", "assistant_mask"),
    *("loss_mask", "label_mask", "response_mask"),
)
_ROW_WEIGHTS = ("weight", "sample_weight", "loss_weight")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_OTHER_LABEL_COLUMNS = (
    *("labels", "train_on_inputs", "train_on_input", "train_on_prompt", "roles_to_train"),
    *("prompt_len", "prompt_length", "loss_weights", "weights", *_LABEL_MASKS),
)
_MESSAGE_KEYS = ("role", "content", "reasoning_content", "tool_calls", "weight")
_NAMES = (
    *(name for names in _FORMATS.values() for name in names),
    *("input", "history", "system", "tools", "chat_template_kwargs"),
    *("labels", "attention_mask", "completion_mask", *_MESSAGE_KEYS),
)
_ALL_NAMES = frozenset(
    (*_NAMES, *_OTHER_NAMES, *_ROW_WEIGHTS, *_MEDIA, "label", "chosen", "rejected", "split")
)
# These are arguments of `apply_chat_template` itself, and would change what is rendered.
_RESERVED_VARIABLES = (
    *("messages", "conversation", "tools", "chat_template", "tokenize"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
)


class Text(NamedTuple):
    """A document in which every token is labelled."""

    text: str


class Completion(NamedTuple):
    """A prompt and its completion as plain text, to which no chat template applies."""

    prompt: str
    completion: str


class Tokens(NamedTuple):
    """A row that is already tokenised. It has several documents if it was packed."""

    documents: list[Document]


Example = Text | Completion | Tokens | Chat


class Columns:
    """The user's `--columns`: the standard names of their own columns, and those to ignore."""

    def __init__(self, flags: Sequence[str] = ()) -> None:
        self.renamed: dict[str, str | None] = {}
        for pair in (pair for flag in flags for pair in flag.split(",")):
            name, _, own = (part.strip() for part in pair.partition("="))
            if not own:
                raise MeshfitError(
                    f"--columns {pair} names no column. Write NAME=YOURS, as in prompt=question."
                )
            if name not in (*_NAMES, "ignore"):
                meant = [f"{own}={name}"] if own in _NAMES else nearest(name, _NAMES)[:1]
                raise MeshfitError(
                    f"--columns {pair}: {name} is not a column that meshfit reads."
                    f"{did_you_mean(meant)} Choose among {', '.join(_NAMES)} and ignore."
                )
            if own in self.renamed or name in self.renamed.values():
                raise MeshfitError(f"--columns names {own} or {name} twice. Name each once.")
            is_reasoning = name == "ignore" and own in REASONING_KEYS
            names = REASONING_KEYS if is_reasoning else (own,)
            self.renamed |= dict.fromkeys(names, None if name == "ignore" else name)


class RowParser:
    """Reads rows, and remembers the columns that it has used and those that it has not."""

    def __init__(
        self, columns: Columns, for_training: bool, has_chat_template: Callable[[], bool]
    ) -> None:
        self._renamed, self._for_training = columns.renamed, for_training
        self._has_chat_template = has_chat_template
        self._mapped = {name for name in self._renamed.values() if name}
        self._mapped_and_found: set[str | None] = set()
        self.unused_columns: dict[str, None] = {}

    def check_mapped_columns_occurred(self) -> None:
        """Refuses a `--columns` that names a column which none of the rows has had."""
        for own, name in self._renamed.items():
            if name and name not in _MESSAGE_KEYS and name not in self._mapped_and_found:
                raise MeshfitError(
                    f"--columns {name}={own}: no row has a column {own}."
                    f"{did_you_mean(nearest(own, self.unused_columns)[:1])}"
                )

    def parse(self, fields: Any) -> Example | None:
        """Returns None for a row with a weight of 0."""
        if not isinstance(fields, dict):
            raise MeshfitError(
                f'a row must be an object, such as {{"text": ...}}, not {fields!r:.40}.'
            )
        row = self._with_standard_names(fields)
        kind = self._format(row)
        weights = [read_switch(row.pop(key), key) for key in _ROW_WEIGHTS if _has(row, key)]
        example: Example
        if kind == "tokens":
            example = _tokens(row)
        elif kind == "text":
            example = Text(_text(row, "text"))
        elif kind == "chat":
            example = self._chat(row, read_messages(row.pop("messages"), "messages", self._renamed))
        elif kind == "completion":
            example = self._completion(row)
        else:
            example = self._instruction(row, self._has_chat_template())
        self._check_unused(row, kind)
        return example if all(weights) else None

    def _with_standard_names(self, fields: dict[str, Any]) -> dict[str, Any]:
        row = {
            key.lower() if self._is_capitalised_name(key, fields) else key: value
            for key, value in fields.items()
            if not is_missing(value)
        }
        mapped = {self._renamed[key]: row.pop(key) for key in list(row) if key in self._renamed}
        self._mapped_and_found.update(mapped)
        for other, name in _OTHER_NAMES.items():
            if other in row and name not in row and name not in mapped:
                row[name] = row.pop(other)
        self.unused_columns |= dict.fromkeys(row.keys() & mapped.keys())
        return row | {name: value for name, value in mapped.items() if name}

    def _is_capitalised_name(self, key: str, fields: dict[str, Any]) -> bool:
        """Whether a column has a standard name in other case, as spreadsheets' headers do."""
        name = key.lower()
        return name in _ALL_NAMES and name not in fields and key not in self._renamed

    def _format(self, row: dict[str, Any]) -> str:
        found = [kind for kind, names in _FORMATS.items() if all(name in row for name in names)]
        # A table has every column in every row, and leaves the cells of other formats empty.
        found = [kind for kind in found if any(_has(row, n) for n in _FORMATS[kind])] or found
        chosen = [kind for kind in found if self._mapped.intersection(_FORMATS[kind])]
        if found:
            return (chosen or found)[0]
        _refuse_preferences(row)
        missing = {name for names in _FORMATS.values() for name in names} - row.keys()
        similar = [near for key in row for near in nearest(key, missing, 0.7)[:1]]
        raise MeshfitError(
            "a row needs text, messages, prompt and completion, instruction and output, or "
            f"input_ids; this one has {', '.join(row) or 'no values'}.{did_you_mean(similar)} Name "
            "your own columns with --columns, as in prompt=question,completion=answer for plain "
            "text, or instruction=question,output=answer for a chat."
        )

    def _completion(self, row: dict[str, Any]) -> Completion | Chat:
        if not any(_holds_messages(row[key]) for key in ("prompt", "completion")):
            system = f"{_text(row, 'system')}\n\n" if _has(row, "system") else ""
            return Completion(system + _text(row, "prompt"), _text(row, "completion"))
        prompt, completion = (
            read_messages(row.pop(key), key, self._renamed)
            if _holds_messages(row[key])
            else [_message(role, _text(row, key))]
            for key, role in (("prompt", "user"), ("completion", "assistant"))
        )
        return self._chat(row, [(message, False) for message, _ in prompt] + completion)

    def _instruction(self, row: dict[str, Any], as_chat: bool) -> Completion | Chat:
        """Reads Alpaca's columns, with the `system` and `history` that LLaMA-Factory adds."""
        instruction, output = _text(row, "instruction"), _text(row, "output")
        given = _text(row, "input") if "input" in row else ""
        if not as_chat and not _has(row, "history") and not _has(row, "reasoning_content"):
            system = _text(row, "system") if "system" in row else ""
            sections = [
                system,
                f"### Instruction:\n{instruction}",
                given and f"### Input:\n{given}",
            ]
            return Completion("\n\n".join([*filter(None, sections), "### Response:\n"]), output)
        history = parse_json(row.pop("history", None) or [], "history")
        if not isinstance(history, list) or not all(map(_is_pair_of_texts, history)):
            raise MeshfitError("history must be a list of pairs, each a question and its answer.")
        pairs = [*history, ("\n\n".join(filter(None, (instruction, given))), output)]
        messages = [
            _message(role, text)
            for pair in pairs
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
        if "reasoning_content" in row:
            messages[-1] = with_reasoning(messages[-1][0], _text(row, "reasoning_content")), True
        return self._chat(row, messages)

    def _chat(self, row: dict[str, Any], messages: list[tuple[Message, bool]]) -> Chat:
        if system := _text(row, "system") if "system" in row else "":
            first = messages[0][0] if messages else {}
            if first.get("role") not in ("system", "developer"):
                messages = [_message("system", system), *messages]
            elif not first["content"]:
                first["content"] = system
            elif first["content"].strip() != system.strip():
                raise MeshfitError(
                    "the system column differs from the system prompt in the messages. Remove "
                    "one of them, or pass --columns ignore=system."
                )
        variables = parse_json(row.pop("chat_template_kwargs", None) or {}, "chat_template_kwargs")
        if not isinstance(variables, dict):
            raise MeshfitError(f"chat_template_kwargs must be an object, not {variables!r:.40}.")
        variables = {key: value for key, value in variables.items() if value is not None}
        if _has(row, "enable_thinking"):
            switch = read_switch(row.pop("enable_thinking"), "enable_thinking")
            variables.setdefault("enable_thinking", switch)
        if _has(row, "documents"):
            variables.setdefault("documents", parse_json(row.pop("documents"), "documents"))
        tools = read_tools(row.pop("tools", None) or variables.pop("tools", None), "tools")
        if reserved := [key for key in _RESERVED_VARIABLES if key in variables]:
            raise MeshfitError(f"chat_template_kwargs cannot set {reserved[0]}. Remove it.")
        return Chat(
            [m for m, _ in messages], [trained for _, trained in messages], tools, variables
        )

    def _check_unused(self, row: dict[str, Any], kind: str) -> None:
        """Refuses a column that says what to train, and remembers the names of the others."""
        left = [key for key in row if _has(row, key)]
        if not left:
            return
        _refuse_preferences(left)
        for key in left:
            value, ignoring = row[key], f"pass --columns ignore={key}"
            if key in ("label", "kto_tag") and kind not in ("text", "tokens") and _is_switch(value):
                raise MeshfitError(
                    f"{key} marks this answer as good or bad, as in KTO's data, and supervised "
                    f"training would learn both kinds. Keep only the good rows, and {ignoring}."
                )
            if key in _MEDIA:
                raise MeshfitError(
                    f"the row has {key}, and meshfit trains on text alone. If the text stands "
                    f"without them, {ignoring}."
                )
            is_mask = kind == "tokens" and "mask" in key and key != "special_tokens_mask"
            if is_mask or (key in _OTHER_LABEL_COLUMNS and (kind, key) != ("text", "labels")):
                raise MeshfitError(
                    f"{key} seems to say which tokens to train, and meshfit cannot apply it to "
                    f"this row. Give input_ids with labels or a completion_mask, or {ignoring}."
                )
            if (
                key == "split"
                and self._for_training
                and split_named(str(value)) not in (None, "train")
            ):
                raise MeshfitError(
                    f"this row's split is {value}, so it is not meant for training. Move such "
                    f"rows to a file of their own, or {ignoring}."
                )
        self.unused_columns |= dict.fromkeys(left)


def _refuse_preferences(columns: Collection[str]) -> None:
    if "chosen" in columns and "rejected" in columns:
        raise MeshfitError(
            "the row has chosen and rejected, so it is preference data. To train on the chosen "
            "answers alone, pass --columns completion=chosen, or messages=chosen if they hold "
            "the prompt too."
        )


def _has(row: dict[str, Any], key: str) -> bool:
    return row.get(key) not in (None, "", [], {})


def _is_switch(value: Any) -> bool:
    return str(value).strip().lower() in ("0", "1", "-1", "0.0", "1.0", "true", "false")


def _is_pair_of_texts(pair: Any) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and all(isinstance(t, str) for t in pair)


def _holds_messages(value: Any) -> bool:
    """Whether a prompt or a completion is a list of messages, which a CSV file writes as JSON."""
    return isinstance(value, list) or str(value).startswith(('[{"role"', '[{"content"'))


def _message(role: str, content: str) -> tuple[Message, bool]:
    return {"role": role, "content": content}, role == "assistant"


def _text(row: dict[str, Any], key: str) -> str:
    """Takes a column of text out of the row. An answer may also be a whole number."""
    text = row.pop(key)
    if type(text) is int and key in ("completion", "output"):
        return str(text)
    if not isinstance(text, str):
        raise MeshfitError(f"{key} must be text, not {text!r:.40}.")
    return text


def _integers(row: dict[str, Any], key: str, length: int | None = None) -> NDArray[np.int64]:
    """Takes a column of whole numbers out of the row."""
    values = parse_json(row.pop(key), key)
    if "mask" in key and isinstance(values, list):
        if not all(value in (0, 1) for value in values):
            raise MeshfitError(f"{key} must hold only 0 and 1, since tokens have equal weights.")
        values = list(map(int, values))
    if not isinstance(values, list) or not set(map(type, values)) <= {int}:
        raise MeshfitError(f"{key} must be a list of whole numbers, not {values!r:.40}.")
    if length not in (None, len(values)):
        raise MeshfitError(
            f"{key} has {len(values)} entries and input_ids has {length}. Make them equally long."
        )
    try:
        return np.array(values, np.int64)
    except OverflowError as error:
        raise MeshfitError(f"{key} has a number too large to be a token. Check the row.") from error


def _tokens(row: dict[str, Any]) -> Tokens:
    ids = _integers(row, "input_ids")
    # If it were passed over, a misspelt `labels` would silently train on every token.
    lists = [key for key, value in row.items() if isinstance(value, list) and "mask" not in key]
    if "labels" not in row and (misspelt := nearest("labels", lists, 0.8)):
        raise MeshfitError(f"unknown key {misspelt[0]}. Did you mean labels?")
    labels = _integers(row, "labels", len(ids)) if _has(row, "labels") else ids
    for key in _LABEL_MASKS:
        if _has(row, key):
            labels = np.where(_integers(row, key, len(ids)), labels, IGNORED)
    starts = _document_starts(row, len(ids))
    if _has(row, "attention_mask"):
        unpadded = _integers(row, "attention_mask", len(ids)) != 0
        ids, labels, starts = ids[unpadded], labels[unpadded], starts[unpadded]
    if not (cuts := np.flatnonzero(starts[1:]) + 1).size:
        return Tokens([Document(ids, labels)])
    return Tokens(list(map(Document, np.split(ids, cuts), np.split(labels, cuts))))


def _document_starts(row: dict[str, Any], length: int) -> NDArray[np.bool_]:
    """Marks where each document of a packed row starts, by the columns that TRL writes."""
    starts = np.zeros(length, np.bool_)
    if _has(row, "position_ids"):
        starts |= _integers(row, "position_ids", length) == 0
    if _has(row, "seq_lengths"):
        lengths = _integers(row, "seq_lengths")
        if lengths.sum() != length or lengths.min() < 1:
            raise MeshfitError(f"seq_lengths must be positive and add up to {length} tokens.")
        starts[lengths.cumsum() - lengths] = True
    return starts
