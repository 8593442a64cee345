"""The vendors' chat templates that `trl` ships, each with a tokenizer that has its tokens."""

import importlib.util
import re
from pathlib import Path

import tokenizers
import transformers

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
# These take only content that is a list of images and texts.
_VISION = ("idefics2", "idefics3", "llava_next", "smolvlm")
NAMES = sorted(
    path.stem
    for path in FOLDER.glob("*.jinja")
    if "_training" not in path.stem and path.stem not in _VISION
)
_SPECIAL_TOKEN = re.compile(
    r"<[|\uff5c][^<>\s'{}]+?>|<[a-z_]+\|>|</?think>|</?tool_call>|</?assistant>|"
    r"<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
)


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_for(name, tokenizer_folder):
    """Returns the tiny tokenizer, with the template and the special tokens that it spells."""
    core = tokenizers.Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    core.add_special_tokens(sorted({*_SPECIAL_TOKEN.findall(source(name))}))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<start>", eos_token="<end>", chat_template=source(name)
    )
