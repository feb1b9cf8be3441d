"""What every command returns, and its tables, CSV files and plots."""

import csv
import json
import os
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .files import check_format, read_json, replacing, write_json

WIDTH = 100  # columns that a command's text should fit
VERSIONS = {"specforce-estimate": 2, "specforce-calibration": 2}  # of the formats that are past their first


class Report(dict[str, Any]):
    """A command's figures, as `--json` prints them. As a string it is the text that the command prints."""

    def __init__(self, entries: Mapping[str, Any], text: Callable[[Any], str] = json.dumps) -> None:
        super().__init__(entries)
        self._text = text

    def __str__(self) -> str:
        return self._text(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_json(Path(path), self)

    @classmethod
    def load(cls, path: str | os.PathLike[str], format: str) -> "Report":
        """Load a saved report, which must have this format. As a string, the result is JSON."""
        entries = read_json(Path(path))
        check_format(Path(path), entries, format, VERSIONS.get(format, 1))
        return cls(entries)


def fitted(text: str) -> str:
    """Wrap each line that is wider than WIDTH."""
    options: dict[str, Any] = {"subsequent_indent": "  ", "break_long_words": False, "break_on_hyphens": False}
    return "\n".join(textwrap.fill(line, WIDTH, **options) for line in text.splitlines())


def table(rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """Align the first `left` columns to the left, and the others to the right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [[*map(str.ljust, row[:left], widths), *map(str.rjust, row[left:], widths[left:])] for row in cells]
    return "\n".join("  ".join(line).rstrip() for line in lines)


def titled_table(title: str, rows: Iterable[tuple[str, Mapping[str, object]]]) -> str:
    """Make a table from each row's label and its cells by heading.

    A column with no value is left out, and no rows give no text. Columns that do not fit WIDTH go on in a table below.
    """

    def text(value: object) -> object:
        if isinstance(value, float):
            return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
        return "" if value is None else value

    rows = list(rows)
    headings = list({heading: None for _, cells in rows for heading, value in cells.items() if value is not None})
    lines = [[label, *(text(cells.get(heading)) for heading in headings)] for label, cells in rows]
    header = [title, *(heading.replace("_", " ") for heading in headings)]
    return "\n\n".join(_parts([header, *lines])) if rows else ""


def _parts(lines: Sequence[Sequence[object]]) -> Iterator[str]:
    """Yield tables that each have the first column, and as many of the next ones as fit."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*lines, strict=True)]
    groups: list[list[int]] = [[]]
    for column in range(1, len(widths)):
        width = widths[0] + sum(2 + widths[each] for each in (*groups[-1], column))
        if width > WIDTH and groups[-1]:
            groups.append([])
        groups[-1].append(column)
    for group in groups:
        yield table([[line[0], *(line[column] for column in group)] for line in lines])


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    def inert(cell: object) -> object:  # a spreadsheet would run text that starts like a formula
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell

    with replacing(path) as temporary, temporary.open("w", newline="", encoding="utf-8", errors="replace") as file:
        csv.writer(file).writerows(map(inert, row) for row in rows)


@contextmanager
def plot(path: Path, width: float, height: float) -> Iterator[Any]:
    """Yield a figure of this size in inches, and then save it. Its text is never read as a formula."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False}), replacing(path) as temporary:
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        figure.savefig(temporary, dpi=120)
