"""Runs `meshfit data` on a tiny model, and reads its samples back as text."""

import itertools
import shutil

import transformers

from support import tiny
from support.cli import meshfit


class DataCommand:
    """`meshfit data` for a tiny Llama, with a folder for the test's files."""

    def __init__(self, folder, tokenizer_folder):
        self.folder, self.model = folder / "data", folder / "model"
        self.folder.mkdir()
        shutil.copytree(tokenizer_folder, self.model)
        tiny.config("llama").save_pretrained(self.model)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)

    def write(self, rows, name="rows.jsonl"):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(rows, str):
            path.write_bytes(rows.encode())
        else:
            tiny.write_jsonl(path, rows)
        return path

    def run(self, data, *flags):
        data = self.write(data) if isinstance(data, list) else data
        return meshfit("data", self.model, "--data", data, "--show", 1000, "--json", *flags)

    def texts(self, data, *flags):
        """Returns the samples as text, with the labelled tokens in square brackets."""
        return [self.text(sample) for sample in self.run(data, *flags).json["shown"]]

    def text(self, sample):
        pairs = zip(sample["input_ids"], sample["labels"], strict=True)
        runs = itertools.groupby(pairs, lambda pair: pair[1] != -100)
        texts = [(self.tokenizer.decode([i for i, _ in run]), labelled) for labelled, run in runs]
        return "".join(f"[{text}]" if labelled else text for text, labelled in texts)
