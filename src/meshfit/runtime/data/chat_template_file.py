"""Applies `--chat-template`, by making a copy of the tokenizer that has the template as its own."""

import hashlib
import shutil
from pathlib import Path

from meshfit.errors import MeshfitError
from meshfit.files import read_json, read_up_to
from meshfit.runtime.data.cache import cached_folder
from meshfit.runtime.data.tokenizer import TOKENIZER_FILES

_TEMPLATE = "chat_template.jinja"  # transformers prefers this to a template in any other file.
_MOST_BYTES = 2**20
_COPIED = ("config.json", "generation_config.json", *TOKENIZER_FILES)


def with_chat_template(tokenizer: Path | None, template_file: Path) -> Path:
    """Returns the folder of a tokenizer that is the given one but for its chat template."""
    template = _read_template(template_file.expanduser())
    if tokenizer is None:
        raise MeshfitError("--chat-template needs a tokenizer. Name one with --tokenizer.")
    names = [n for n in _COPIED if (tokenizer / n).is_file() and not n.startswith("chat_template")]
    digest = hashlib.sha256(template.encode())
    for name in names:
        digest.update(name.encode() + (tokenizer / name).read_bytes())

    def write(folder: Path) -> None:
        for name in names:
            shutil.copyfile(tokenizer / name, folder / name)
        (folder / _TEMPLATE).write_text(template, encoding="utf-8")

    def is_whole(folder: Path) -> bool:
        return all((folder / name).is_file() for name in (*names, _TEMPLATE))

    return cached_folder(f"tokenizer-{digest.hexdigest()[:24]}", is_whole, write)


def _read_template(path: Path) -> str:
    if path.suffix.lower() == ".json":
        template = read_json(path).get("chat_template")
    else:
        refusal = f"--chat-template {path} is over 1 MiB, so it is no template. Check the path."
        template = read_up_to(path, _MOST_BYTES, refusal, "strict")
    if not isinstance(template, str) or "messages" not in template:
        raise MeshfitError(
            f"--chat-template {path} holds no chat template. Give a Jinja file that renders "
            "`messages`, or a tokenizer_config.json with a chat_template."
        )
    return template
