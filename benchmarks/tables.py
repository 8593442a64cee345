"""Results as Markdown, ready for the docs."""


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def print_table(head: list[str], rows: list[list[str]]) -> None:
    print()
    for cells in (head, ["---"] * len(head), *rows):
        print(f"| {' | '.join(cells)} |")
