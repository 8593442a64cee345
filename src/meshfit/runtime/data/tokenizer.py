"""Finds and loads a model's tokenizer."""

from pathlib import Path
from typing import Any

from meshfit.errors import MeshfitError

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_FILES = (
    *_VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)


def has_tokenizer(folder: Path) -> bool:
    """Asked first, because transformers makes an empty tokenizer from a config alone."""
    return any((folder / name).is_file() for name in _VOCABULARIES)


def load_tokenizer(folder: Path) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Its many file formats raise many kinds.
        raise MeshfitError(
            f"Cannot load the tokenizer in {folder}: {error}. Name another with --tokenizer."
        ) from error
