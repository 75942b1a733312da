"""Draws the README's chart from the benchmark page's table of GGUF files."""

from dataclasses import dataclass
from html import escape

WORKLOADS = {"prefill": "Prefill", "decode": "Decode", "16-streams": "16 streams"}
# Mid tones, with a contrast of about 4 against both white and GitHub's dark background.
COLOURS = {"Sennit": "#2f7ee6", "Fastest peer": "#767e89"}
THEIRS = COLOURS["Fastest peer"]
LABEL_WIDTH, COLUMN_WIDTH, BAR_WIDTH = 290, 210, 104
HEADER_HEIGHT, ROW_HEIGHT, BAR_HEIGHT = 66, 54, 15
WIDTH = LABEL_WIDTH + COLUMN_WIDTH * len(WORKLOADS)


@dataclass(frozen=True)
class Row:
    model: str
    hardware: str
    records: dict[str, dict[str, str]]  # cells by workload and then by heading


def read_table(markdown: str) -> dict[str, dict[str, dict[str, str]]]:
    """The table of `compare_gguf`: cells by file, workload and heading."""
    lines = (line.strip("| ") for line in markdown.splitlines() if line.startswith("|"))
    headings, _, *rows = ([cell.strip(" `") for cell in line.split("|")] for line in lines)
    table: dict[str, dict[str, dict[str, str]]] = {}
    for cells in rows:
        record = dict(zip(headings, cells, strict=False))
        table.setdefault(record["File"], {})[record["Workload"]] = record
    return table


def _text(x: float, y: float, content: str, colour: str = THEIRS, size: int = 13, weight: int = 400) -> str:
    style = f'fill="{colour}" font-size="{size}" font-weight="{weight}"'
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(content)}</text>'


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{BAR_HEIGHT}" rx="2" fill="{colour}"/>'


def _pair(x: float, y: float, record: dict[str, str]) -> list[str]:
    """Two bars from zero. The faster engine's has the full width."""
    headings, ratio = list(record), record["Over the fastest"]
    cells = (record[name] for name in headings[headings.index("Sennit") : headings.index("Over the fastest")])
    ours, *theirs = (float(cell.strip("*").replace(",", "")) for cell in cells if cell != "fails")
    rates = {"Sennit": ours, "Fastest peer": max(theirs)}
    shapes = []
    for engine, rate in rates.items():
        width, colour = BAR_WIDTH * rate / max(rates.values()), COLOURS[engine]
        label = f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"
        if engine == "Sennit":
            label += f" ({ratio}\N{MULTIPLICATION SIGN})"
        shapes += [_bar(x, y, width, colour), _text(x + width + 6, y + 12, label, colour, size=12)]
        y += BAR_HEIGHT + 3
    return shapes


def draw(rows: list[Row]) -> str:
    title = "Tokens a second on the same 4-bit file"
    columns = {name: LABEL_WIDTH + index * COLUMN_WIDTH for index, name in enumerate(WORKLOADS)}
    shapes = [
        f"<title>{title}: Sennit beside the fastest peer</title>",
        _text(8, 22, title, size=15, weight=700),
        _text(8, HEADER_HEIGHT - 10, "Each pair has its own scale", size=12),
    ]
    for index, (engine, colour) in enumerate(COLOURS.items()):
        x = WIDTH - COLUMN_WIDTH + 84 * index
        shapes += [_bar(x, 10, BAR_HEIGHT, colour), _text(x + BAR_HEIGHT + 6, 22, engine, colour)]
    shapes += [_text(x, HEADER_HEIGHT - 10, WORKLOADS[name], weight=700) for name, x in columns.items()]
    for index, row in enumerate(rows):
        y, table = HEADER_HEIGHT + index * ROW_HEIGHT, row.records
        shapes += [
            f'<path d="M8 {y}.5H{WIDTH - 8}" stroke="{THEIRS}" stroke-opacity="0.35"/>',
            _text(8, y + 23, row.model, weight=700),
            _text(8, y + 41, row.hardware, size=12),
        ]
        for name, x in columns.items():
            if name in table:
                shapes += _pair(x, y + 11, table[name])
    height = HEADER_HEIGHT + len(rows) * ROW_HEIGHT
    frame = f'width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
    font = 'font-family="Helvetica, Arial, sans-serif"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {frame} {font} role="img">', *shapes, "</svg>\n"]
    )
