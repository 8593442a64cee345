"""Finds and loads a model's tokenizer."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meshfit.errors import MeshfitError
from meshfit.files import clean_copies

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# transformers takes this template in place of the default one for a chat with tools.
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
TOKENIZER_FILES = (
    *_VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    TOOL_TEMPLATE,
)


def has_tokenizer(folder: Path) -> bool:
    """Asked first, because transformers makes an empty tokenizer from a config alone."""
    return any((folder / name).is_file() for name in _VOCABULARIES)


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[Any]:
    import transformers

    transformers.logging.set_verbosity_error()
    with clean_copies({name: folder / name for name in ("config.json", *TOKENIZER_FILES)}) as clean:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(clean, trust_remote_code=False)
        except Exception as error:  # Its many file formats raise many kinds.
            raise MeshfitError(
                f"Cannot load the tokenizer in {folder}: {error}. Name another with --tokenizer."
            ) from error
        yield tokenizer


def load_tokenizer(folder: Path) -> Any:
    with _opened(folder) as tokenizer:
        return tokenizer


def copy_tokenizer(folder: Path, target: Path) -> None:
    with _opened(folder) as tokenizer:
        tokenizer.save_pretrained(target)


def tokenize(tokenizer: Any, text: str, **options: bool) -> Any:
    """Calls the tokenizer, which would fail obscurely on text that is not valid Unicode."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise MeshfitError(
            f"the text holds half of a surrogate pair, {text[error.start]!r}. Remove it."
        ) from error
    return tokenizer(text, return_attention_mask=False, **options)
