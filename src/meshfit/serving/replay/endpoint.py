"""An OpenAI-compatible server: where it is, its key, and what it is asked."""

import json
import os
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import parse_qsl, urlsplit, urlunsplit

from meshfit.errors import MeshfitError

KEY_VARIABLE = "OPENAI_API_KEY"
_CHAT, _PLAIN = "/chat/completions", "/completions"
_QUOTED_CHARACTERS, _SHORTEST_SECRET = 300, 8


@dataclass(frozen=True)
class Endpoint:
    base: str  # Usually it ends in /v1.
    chats: bool
    query: str = field(repr=False)  # It may hold a secret too.
    key: str = field(repr=False)

    @classmethod
    def of(cls, url: str) -> Self:
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            known = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            known = False
        if not known or any(letter.isspace() for letter in parts.netloc):
            raise MeshfitError("--url is not an address such as http://127.0.0.1:8000. Mend it.")
        if "@" in parts.netloc:
            raise MeshfitError(f"--url holds a user's name. Drop it, and set {KEY_VARIABLE}.")
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise MeshfitError(f"{KEY_VARIABLE} has characters that no key has. Set it again.")
        path = parts.path.rstrip("/")
        base = path.removesuffix(_CHAT).removesuffix(_PLAIN) if path else "/v1"
        return cls(urlunsplit((*parts[:2], base, "", "")), path.endswith(_CHAT), parts.query, key)

    @property
    def url(self) -> str:
        return self.base + (_CHAT if self.chats else _PLAIN)

    @property
    def headers(self) -> dict[str, str]:
        key = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        # A compressed stream may be held back.
        return {"Content-Type": "application/json", "Accept-Encoding": "identity"} | key

    def with_query(self, url: str) -> str:
        return f"{url}?{self.query}" if self.query else url

    def body(self, model: str, prompt: str, output_tokens: int, ignore_eos: bool) -> bytes:
        messages = [{"role": "user", "content": prompt}]
        content: dict[str, object] = {
            "model": model,
            **({"messages": messages} if self.chats else {"prompt": prompt}),
            "max_tokens": output_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **({"ignore_eos": True} if ignore_eos else {}),
        }
        return json.dumps(content).encode()

    def quoted(self, text: str) -> str:
        """A server's words, fit to show. Some repeat the key that they refuse."""
        values = (value for _, value in parse_qsl(self.query) if len(value) >= _SHORTEST_SECRET)
        for secret in filter(None, (self.key, json.dumps(self.key)[1:-1], self.query, *values)):
            text = text.replace(secret, "***")
        shown = "".join(letter if letter.isprintable() else " " for letter in text)
        return " ".join(shown.split())[:_QUOTED_CHARACTERS]
