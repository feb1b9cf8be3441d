"""From the candidates' results to what should run."""

import math
from collections.abc import Iterable
from typing import Any

from ..ops.attention_table import table_rows
from ..ops.tuning_record import Shape
from .trial import PASSED

Result = dict[str, Any]
Times = dict[int, float]  # microseconds by row count


def choose(results: Iterable[Result], shape: Shape) -> dict[str, Any]:
    """Only a candidate that passed can win, and only against one that was tried."""
    results = list(results)
    few, many, hopper, int8 = (fastest(results, kernel) for kernel in ("triton few", "triton many", "hopper", "int8"))
    triton = times_of(few) | times_of(many)
    hopper_min_rows = _wins_from(times_of(hopper), triton)
    ours = triton | {rows: us for rows, us in times_of(hopper).items() if rows >= (hopper_min_rows or math.inf)}
    fp8, bf16 = (times_of(fastest(results, f"linear {dtype}")) for dtype in ("fp8", "bf16"))
    is_narrow = shape.head_dim <= 128  # wider heads have tiles of their own
    return {
        "few_row_tiles": few["options"] if few and is_narrow else None,
        "many_row_tiles": many["options"] if many and is_narrow else None,
        "hopper_tiles": hopper and hopper["options"],
        "int8_tiles": int8 and int8["options"],
        "hopper_min_rows": hopper_min_rows,
        "fp8_min_rows": _wins_from(fp8, bf16),
        "attention_table": _table(results, ours, shape),
    }


def fastest(results: Iterable[Result], kernel: str) -> Result | None:
    """Of a kernel's tiles that passed, those with the least time over all row counts."""
    passed = [result for result in results if result["kernel"] == kernel and result["outcome"] == PASSED]
    return min(passed, key=lambda result: sum(result["us"].values()), default=None)


def times_of(result: Result | None) -> Times:
    return {} if result is None else {int(rows): us for rows, us in result["us"].items()}


def best_cudnn(results: Iterable[Result]) -> dict[int, tuple[float, int]]:
    """By row count, its least time and the splits that gave it."""
    best: dict[int, tuple[float, int]] = {}
    for result in results:
        if result["kernel"] == "cudnn" and result["outcome"] == PASSED:
            for rows, us in times_of(result).items():
                splits = result["options"].get("splits") or result["options"][str(rows)]  # a short trial's vary
                best[rows] = min(best.get(rows, (math.inf, 0)), (us, splits))
    return best


def _wins_from(challenger: Times, holder: Times) -> int | None:
    """The least row count from which the challenger is faster at every one."""
    least = None
    for rows in sorted(challenger, reverse=True):
        if not challenger[rows] < holder.get(rows, 0):
            break
        least = rows
    return least


def _table(results: list[Result], ours: Times, shape: Shape) -> list[dict[str, Any]]:
    """In a table, "triton" stands for whichever of our kernels has that row count."""
    cudnn = best_cudnn(results)
    tried_cudnn = any(result["kernel"] == "cudnn" for result in results)
    entries = []
    for rows in shape.row_counts:
        us, splits = cudnn.get(rows, (math.inf, 0))
        sizes = {"rows": table_rows(rows), "heads": shape.heads, "head_dim": shape.head_dim, "keys": shape.keys}
        if us < ours.get(rows, math.inf):
            entries.append({**sizes, "backend": "cudnn", "splits": splits})
        elif rows in ours and tried_cudnn:
            entries.append({**sizes, "backend": "triton", "splits": None})
    return entries
