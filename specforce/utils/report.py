"""What every command returns, and its tables, CSV files and plots."""

import csv
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .files import check_format, read_json, replacing, write_json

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
        """All that a saved report of this format holds. As a string it is JSON."""
        entries = read_json(Path(path))
        check_format(Path(path), entries, format, VERSIONS.get(format, 1))
        return cls(entries)


def table(rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns: the first to the left, the others to the right."""
    cells = [[str(cell) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = [[name.ljust(first), *map(str.rjust, rest, widths)] for name, *rest in cells]
    return "\n".join("  ".join(line).rstrip() for line in lines)


def titled_table(title: str, rows: Iterable[tuple[str, Mapping[str, object]]]) -> str:
    """From each row's label and its cells by heading. A column with no value is left out, and no rows give no text."""

    def text(value: object) -> object:
        if isinstance(value, float):
            return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
        return "" if value is None else value

    rows = list(rows)
    headings = list({heading: None for _, cells in rows for heading, value in cells.items() if value is not None})
    lines = [[label, *(text(cells.get(heading)) for heading in headings)] for label, cells in rows]
    header = [title, *(heading.replace("_", " ") for heading in headings)]
    return table([header, *lines]) if rows else ""


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    def inert(cell: object) -> object:  # a spreadsheet would run text that starts like a formula
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell

    with replacing(path) as temporary, temporary.open("w", newline="", encoding="utf-8", errors="replace") as file:
        csv.writer(file).writerows(map(inert, row) for row in rows)


@contextmanager
def plot(path: Path, width: float, height: float) -> Iterator[Any]:
    """Yields a figure of so many inches, and saves it. Its text is never read as a formula."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False}), replacing(path) as temporary:
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        figure.savefig(temporary, dpi=120)
