"""Tokenises chats, and labels the tokens that the assistant generates."""

import functools
import json
import re
from collections import Counter
from datetime import date
from typing import Any

import numpy as np

from meshfit.errors import MeshfitError
from meshfit.runtime.data.chat import RenderedTurn, render_chat
from meshfit.runtime.data.corpus import IGNORED, Document
from meshfit.runtime.data.messages import STANDARD_KEYS, Chat
from meshfit.runtime.data.reading import EMPTY_ANSWER, ReadingReport
from meshfit.runtime.data.template import ChatTemplate, pin_date
from meshfit.runtime.data.tokenizer import tokenize

_CACHED_TEMPLATES = 16
# A piece of a sample is tokenised after this much of the text before it.
_CONTEXT_CHARS = 64
# No token spans one of these and the text after it, in some tokenizer or other.
_SEPARATORS = ("", "\n", "0", "\x01")


class ChatEncoder:
    """Encodes chats, and collects the tokens that their template uses."""

    def __init__(self, tokenizer: Any, today: date, reading: ReadingReport) -> None:
        if not tokenizer.chat_template:
            raise MeshfitError(
                "this row is a chat, but the tokenizer has no chat template. Name a model that "
                "has one with --tokenizer, such as this one's instruct version, or a template "
                "with --chat-template."
            )
        self._tokenizer, self._today, self._reading = tokenizer, today, reading
        self._template = functools.lru_cache(_CACHED_TEMPLATES)(self._make_template)
        added = tokenizer.added_tokens_decoder
        self._added_ids = {index for index, token in added.items() if token.content.strip()}
        special = [token.content for token in added.values() if token.special]
        self._special_token = re.compile("|".join(map(re.escape, special)) or r"(?!)")
        self.stop_tokens: Counter[int] = Counter()
        self.template_tokens: set[int] = set()
        self.unused_keys: dict[str, None] = {}

    def documents(self, chat: Chat) -> list[Document]:
        """Returns one document for each of the chat's samples."""
        template = self._template(bool(chat.tools), json.dumps(chat.variables, default=str))
        samples = render_chat(template, chat)
        if samples:
            self._inspect(template, chat)
        return [self._document(turns) for turns in samples]

    def _make_template(self, has_tools: bool, variables: str) -> ChatTemplate:
        # A tokenizer may have a second template for chats with tools.
        source = self._tokenizer.get_chat_template(tools=[{}] if has_tools else None)
        return ChatTemplate(self._tokenizer, pin_date(source, self._today), json.loads(variables))

    def _inspect(self, template: ChatTemplate, chat: Chat) -> None:
        """Records what the user should know about a chat that can be trained."""
        keys = [key for message in chat.messages for key in message if key not in STANDARD_KEYS]
        for column, names in (("messages", keys), ("chat_template_kwargs", chat.variables)):
            unread = (f"{column}.{name}" for name in names if not template.reads(name))
            self.unused_keys |= dict.fromkeys(unread)
        answers = [m for m, labelled in zip(chat.messages, chat.labelled, strict=True) if labelled]
        first = chat.messages[: chat.labelled.index(True) + 1]
        if chat.tools and template.omissions(first, has_tools=True).drops_tools:
            self._reading.remark("the chat template leaves out the tools, as it does in a server")
        if any(not answer["content"].strip() and "tool_calls" not in answer for answer in answers):
            self._reading.remark(EMPTY_ANSWER)
        if not template.has_stop_token:
            self._reading.remark(
                "the answers get the end-of-text token, since the chat template ends a turn with "
                "none of this tokenizer's special tokens"
            )
        opening, closing = (tag.strip() for tag in template.reasoning_tags or ("", ""))
        texts = [answer["content"].lstrip() for answer in answers]
        if opening not in ("", "<think>") and any(text.startswith("<think>") for text in texts):
            self._reading.remark(
                "reasoning in <think> tags is trained as part of the answer, since this chat "
                "template has other tags; give it as reasoning_content to have those used"
            )
        if closing and any(closing in text and not text.startswith(opening) for text in texts):
            self._reading.remark(f"an answer has {closing}, so the text before it is reasoning")
        if any(self._special_token.search(message["content"]) for message in chat.messages):
            self._reading.remark("a message spells a special token, which is read as that token")

    def _document(self, turns: list[RenderedTurn]) -> Document:
        """Tokenises each prompt without its completion, as a server does."""
        ids, labels, before = list[int](), list[int](), ""
        for prompt, completion in turns:
            prompt_ids = self._continuation(before, prompt)
            before = (before + prompt)[-_CONTEXT_CHARS:]
            completion_ids = self._continuation(before, completion)
            before = (before + completion)[-_CONTEXT_CHARS:]
            ids += prompt_ids + completion_ids
            labels += [IGNORED] * len(prompt_ids) + completion_ids
            self.stop_tokens[completion_ids[-1]] += 1
        self.template_tokens |= self._added_ids.intersection(ids)
        return Document(np.array(ids, np.int64), np.array(labels, np.int64))

    def _continuation(self, before: str, text: str) -> list[int]:
        """Returns the tokens that spell `text` after the tokens of `before`.

        Tokenising `text` alone would not do, since many tokenizers put a space before a text.
        """
        for separator in _SEPARATORS:
            start = before + separator
            known = self._ids(start) if start else []
            ids = self._ids(start + text)
            if ids[: len(known)] == known:
                return ids[len(known) :]
        raise MeshfitError(
            f"the tokenizer joins {before[-20:]!r} and {text[:20]!r} in one token, so the answer "
            "cannot be told from its prompt. Use a --tokenizer that goes with the chat template."
        )

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = tokenize(self._tokenizer, text, add_special_tokens=False)["input_ids"]
        return ids
