"""The flags that say which data to read, and how its rows become samples."""

import re
from datetime import date
from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from meshfit.files import exists
from meshfit.values import Positive, Value


def _names(value: object) -> object:
    """One name is a list of one."""
    names = [value] if isinstance(value, str | Path) else value
    return [str(name) for name in names] if isinstance(names, list | tuple) else names


def _numbers(value: object) -> object:
    return re.split(r"[,\s]+", value.strip()) if isinstance(value, str) else value


Names = Annotated[tuple[str, ...], BeforeValidator(_names)]


class DataOptions(Value):
    """The data flags that `train`, `plan train` and `data` share."""

    data: Annotated[Names, Field(min_length=1)]
    # Each data set's share of the samples. None gives every sample the same weight.
    data_weights: Annotated[tuple[Positive, ...] | None, BeforeValidator(_numbers)] = None
    eval_data: Names = ()
    eval_split: Annotated[float, Field(gt=0, lt=1)] | None = None
    columns: Names = ()
    tokenizer: str | None = None
    chat_template: Path | None = None
    pack: bool = False
    add_eos: bool = True
    split_text: bool = True  # False cuts a long `text` row at the sequence length.
    keep_unlabelled: bool = False  # Runs of format 1 keep the rows that have no label.
    # Some chat templates write today's date. A run keeps the date on which it began.
    template_date: date = Field(default_factory=date.today)

    @model_validator(mode="after")
    def _data_flags_agree(self) -> Self:
        if self.data_weights and len(self.data_weights) != len(self.data):
            raise ValueError(
                f"--data-weights has {len(self.data_weights)} weights for {len(self.data)} data "
                "sets. Give one for each --data, in the same order"
            )
        if self.eval_data and self.eval_split:
            raise ValueError("--eval-data and --eval-split both name the held-out data. Drop one")
        return self

    @property
    def holds_out(self) -> bool:
        """Whether there is evaluation data."""
        return bool(self.eval_data or self.eval_split)

    def with_absolute_data_paths(self) -> Self:
        """Returns the same options in a form that means the same from any working directory."""
        return self.replace(
            data=tuple(map(_absolute, self.data)),
            eval_data=tuple(map(_absolute, self.eval_data)),
            tokenizer=self.tokenizer and _absolute(self.tokenizer),
            chat_template=self.chat_template and self.chat_template.expanduser().absolute(),
        )


def _absolute(name: str) -> str:
    """A name that is no path is one on the Hugging Face Hub, and stays as it is."""
    path = Path(name).expanduser()
    return str(path.absolute()) if exists(path) else name
