"""What `meshfit data` shows, and the sample that `meshfit train` prints before it starts."""

from rich.console import Console

from meshfit.report.text import say
from meshfit.runtime.run import SamplePreview


def show_sample(console: Console, sample: SamplePreview) -> None:
    say(console, "".join(f"[[{text}]]" if labelled else text for text, labelled in sample.runs))
