"""Results as Markdown."""


def print_table(headings: list[str], rows: list[list[str]], num_labels: int) -> None:
    """The columns after the first `num_labels` hold numbers."""
    rule = ["---"] * num_labels + ["---:"] * (len(headings) - num_labels)
    for cells in (headings, rule, *rows):
        print(f"| {' | '.join(cells)} |")
