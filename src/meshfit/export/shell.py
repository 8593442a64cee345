"""Text that stays text in a shell's words and in comments."""

import os
import shlex

from meshfit.errors import MeshfitError

SHEBANG, STRICT = "#!/usr/bin/env bash", "set -euo pipefail"


def quote(text: str) -> str:
    """One bash word on one line, so that no part of it can pass for a comment or a directive."""
    if "\0" in text:
        raise MeshfitError(f"{text!r} has a NUL character, which no command can take. Remove it.")
    if text.isprintable():
        return shlex.quote(text)
    escaped = (
        chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}"
        for byte in os.fsencode(text)
    )
    return f"$'{''.join(escaped)}'"


def one_line(text: str) -> str:
    """For comments and messages."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def operand(path: str) -> str:
    """Only a path can start with a dash, and so it cannot be taken for a flag."""
    return f"./{path}" if path.startswith("-") else path
