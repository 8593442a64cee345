"""The flags that say which data to read, named as `DataOptions` names them."""

from functools import partial
from pathlib import Path
from typing import Annotated

from meshfit.cli.options import flag, sharing

PANEL = "Data"
_flag = partial(flag, PANEL)


def _declared(
    data: Annotated[
        list[str] | None,
        _flag(
            "A text, JSONL, CSV or Parquet file, a folder of them, or a Hub data set. Repeat it "
            "for several.",
            "DATA",
        ),
    ] = None,
    data_weights: Annotated[
        str | None,
        _flag("Each --data's share of the samples, such as 3,1.", "W,W", "by their sizes"),
    ] = None,
    eval_data: Annotated[
        list[str] | None, _flag("Evaluation data, which is never trained on.", "DATA")
    ] = None,
    eval_split: Annotated[
        float | None, _flag("Hold this share of the rows out for evaluation.", "SHARE")
    ] = None,
    columns: Annotated[
        list[str] | None,
        _flag(
            "Your columns' meanings, such as prompt=question. Repeat it for several.", "NAME=YOURS"
        ),
    ] = None,
    tokenizer: Annotated[str | None, _flag("Use this model's tokenizer instead.", "MODEL")] = None,
    chat_template: Annotated[
        Path | None, _flag("Use this Jinja chat template, and save it with the result.", "FILE")
    ] = None,
    pack: Annotated[bool | None, _flag("Join short rows into full samples.", None, "no")] = None,
    add_eos: Annotated[
        bool | None, _flag("End each text row or file with the end-of-text token.", None, "yes")
    ] = None,
    split_text: Annotated[
        bool | None,
        _flag("Split a long text row into samples, or else cut it.", None, "yes"),
    ] = None,
) -> None:
    """Only its signature is used."""


takes_data_flags = sharing(_declared)
