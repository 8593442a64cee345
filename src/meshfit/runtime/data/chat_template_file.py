"""Applies `--chat-template`, by making a copy of the tokenizer that has the template as its own."""

import hashlib
import shutil
from pathlib import Path

from meshfit.errors import MeshfitError
from meshfit.files import read_json, read_up_to, write_text
from meshfit.runtime.data.cache import cached_folder
from meshfit.runtime.data.tokenizer import TOKENIZER_FILES, TOOL_TEMPLATE

_TEMPLATE = "chat_template.jinja"  # transformers prefers this to a template in any other file.
_MOST_BYTES = 2**20
_COPIED = ("config.json", "generation_config.json", *TOKENIZER_FILES)


def with_chat_template(tokenizer: Path | None, template_file: Path) -> Path:
    """Returns the folder of a tokenizer that is the given one but for its chat template."""
    templates = _read_templates(template_file.expanduser())
    if tokenizer is None:
        raise MeshfitError("--chat-template needs a tokenizer. Name one with --tokenizer.")
    copied = [
        name for name in _COPIED if (tokenizer / name).is_file() and "chat_template" not in name
    ]
    digest = hashlib.sha256(repr(templates).encode())
    for name in copied:
        digest.update(name.encode() + (tokenizer / name).read_bytes())

    def write(folder: Path) -> None:
        for name in copied:
            shutil.copyfile(tokenizer / name, folder / name)
        for name, template in templates.items():
            write_text(folder / name, template)

    def is_whole(folder: Path) -> bool:
        return all((folder / name).is_file() for name in (*copied, *templates))

    return cached_folder(f"tokenizer-{digest.hexdigest()[:24]}", is_whole, write)


def _read_templates(path: Path) -> dict[str, str]:
    """Returns the default template, and any for tools, by the names of their files."""
    if path.suffix.lower() == ".json":
        found = read_json(path).get("chat_template")
    else:
        refusal = f"--chat-template {path} is over 1 MiB, so it is no template. Check the path."
        found = read_up_to(path, _MOST_BYTES, refusal, "strict")
    named = found if isinstance(found, list) else [{"name": "default", "template": found}]
    templates = {
        file: str(each.get("template"))
        for name, file in (("default", _TEMPLATE), ("tool_use", TOOL_TEMPLATE))
        for each in named
        if isinstance(each, dict) and each.get("name") == name
    }
    if "messages" not in templates.get(_TEMPLATE, ""):
        raise MeshfitError(
            f"--chat-template {path} holds no chat template. Give a Jinja file that renders "
            "`messages`, or a tokenizer_config.json with a chat_template."
        )
    return templates
