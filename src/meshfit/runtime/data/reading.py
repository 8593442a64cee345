"""What was found in the data while it was tokenised, and the sentences that tell the user."""

from pydantic import BaseModel

from meshfit.units import plural

EMPTY_ANSWER = "an answer is empty, which teaches the model to stop at once"


class ReadingReport(BaseModel):
    """The counts that the encoder keeps. A text file counts as one row."""

    rows: int = 0
    dropped_rows: int = 0  # These gave no sample, because none of their tokens is labelled.
    split_chats: int = 0
    split_texts: int = 0
    cut_rows: int = 0
    lost_tokens: int = 0
    lost_answers: int = 0  # Nothing of these is trained.
    cut_answers: int = 0  # These lost their end, and with it their stop token.
    needed_seq_len: int = 0  # The length of the longest sample that was cut.
    unused_columns: list[str] = []
    remarks: dict[str, int] = {}  # Each thing that the user should check, and its number of rows.

    def remark(self, text: str) -> None:
        self.remarks[text] = self.remarks.get(text, 0) + 1

    def sentences(self, seq_len: int, context: int) -> list[str]:
        """Describes everything that was not trained as it stands in the data."""
        found = []
        if self.cut_rows:
            losses = [plural(self.lost_tokens, "token")]
            if self.lost_answers:
                losses.append(plural(self.lost_answers, "whole answer"))
            if self.cut_answers:
                losses.append(f"the end of {plural(self.cut_answers, 'answer')}")
            beyond = f", but the model's context is {context:,}" * (self.needed_seq_len > context)
            found.append(
                f"Cutting {plural(self.cut_rows, 'row')} at {seq_len:,} tokens lost "
                f"{' and '.join(losses)}. --seq-len {self.needed_seq_len} would keep "
                f"everything{beyond}."
            )
        if self.dropped_rows:
            found.append(f"Dropped {plural(self.dropped_rows, 'row')} with no labelled token.")
        if self.split_chats:
            found.append(
                f"Split {plural(self.split_chats, 'chat')} into several samples, because the chat "
                "template rewrites a turn once another follows it."
            )
        if self.split_texts:
            texts = plural(self.split_texts, "long text")
            found.append(f"Split {texts} into samples of {seq_len:,} tokens.")
        return found + [f"In {plural(n, 'row')}, {text}." for text, n in self.remarks.items()]
