"""A profile's table as data: one row for each kernel and shape, and one for the gaps between kernels."""

from collections.abc import Iterable, Sequence
from typing import Any

from ..roofline import Peaks
from .tracing import STAGES, Call

GAPS = "gaps"
Row = dict[str, Any]


def kernel_rows(calls: Iterable[tuple[Call, float]], peaks: Peaks, chunk_ms: float | None) -> list[Row]:
    """Add up calls, each with its ms, into rows sorted by the time that they lose.

    If `chunk_ms` is None, the rows get no times, and are sorted by their bound.
    """
    rows: dict[tuple[str, ...], Row] = {}
    for (stage, _, work), ms in calls:
        row = _empty_row(work.name, str(work.shape), stage)
        row = rows.setdefault(row_key(row), row)
        row["calls"] += 1
        row["flops"] += work.flops
        row["bytes"] += work.bytes
        row["bound_ms"] += peaks.bound_ms(work)
        row["ms"] += ms
    if chunk_ms is None:
        untimed = [row | {"ms": None, "lost_ms": None} for row in rows.values()]
        return sorted(untimed, key=lambda row: -row["bound_ms"])

    gaps = _empty_row(GAPS, "", None) | {"ms": chunk_ms - sum(row["ms"] for row in rows.values())}
    timed = [row | {"lost_ms": row["ms"] - row["bound_ms"]} for row in (*rows.values(), gaps)]
    return sorted(timed, key=lambda row: -row["lost_ms"])


def row_key(row: Row) -> tuple[str, ...]:
    return row["name"], row["shape"], row["stage"]


def total_of(rows: Sequence[Row]) -> Row:
    """Return the sums of the rows' figures. A figure that one row lacks is None."""
    columns = {name: [row[name] for row in rows] for name in ("calls", "flops", "bytes", "ms", "bound_ms", "lost_ms")}
    return {name: None if None in column else sum(column) for name, column in columns.items()}


def stage_totals(rows: Sequence[Row]) -> dict[str, Row]:
    by_stage = {stage: [row for row in rows if row["stage"] == stage] for stage in STAGES}
    return {stage: total_of(own) for stage, own in by_stage.items() if own}


def _empty_row(name: str, shape: str, stage: str | None) -> Row:
    return dict(name=name, shape=shape, stage=stage, calls=0, flops=0, bytes=0, ms=0.0, bound_ms=0.0)
