"""Turns the trials' times into a GPU's settings, and into a report of them."""

import math
from collections.abc import Iterable
from typing import Any

from ..ops.tuning import Shape, table_rows
from ..utils.report import table
from .trial import PASSED

Result = dict[str, Any]
Times = dict[int, float]  # microseconds by row count
SHOWN_ROWS = (64, 128, 512, 2048)


def choose(results: Iterable[Result], shape: Shape) -> dict[str, Any]:
    """Return the settings that the results favour. Only a candidate that passed can win, and only against one tried."""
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
        "hopper_tiles": hopper["options"] if hopper else None,
        "int8_tiles": int8["options"] if int8 else None,
        "hopper_min_rows": hopper_min_rows,
        "fp8_min_rows": _wins_from(fp8, bf16),
        "attention_table": _table(results, ours, shape),
    }


def fastest(results: Iterable[Result], kernel: str) -> Result | None:
    """Return the result of the kernel's tiles that passed with the least time over all row counts."""
    passed = [result for result in results if result["kernel"] == kernel and result["outcome"] == PASSED]
    return min(passed, key=lambda result: sum(result["us"].values()), default=None)


def times_of(result: Result | None) -> Times:
    return {} if result is None else {int(rows): us for rows, us in result["us"].items()}


def best_cudnn(results: Iterable[Result]) -> dict[int, tuple[float, int]]:
    """Return, by row count, cuDNN's least time and the splits that gave it."""
    best: dict[int, tuple[float, int]] = {}
    for result in results:
        if result["kernel"] == "cudnn" and result["outcome"] == PASSED:
            for rows, us in times_of(result).items():
                splits = result["options"].get("splits") or result["options"][str(rows)]  # a short trial's vary
                best[rows] = min(best.get(rows, (math.inf, 0)), (us, splits))
    return best


def _wins_from(challenger: Times, holder: Times) -> int | None:
    """Return the least row count from which the challenger is faster at every one."""
    least = None
    for rows in sorted(challenger, reverse=True):
        if not challenger[rows] < holder.get(rows, 0):
            break
        least = rows
    return least


def _table(results: list[Result], ours: Times, shape: Shape) -> list[dict[str, Any]]:
    """Return the attention table's entries.

    In them, "triton" stands for whichever of our kernels has that row count.
    """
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


def as_text(record: dict[str, Any]) -> str:
    shape = record["shape"]
    shown = [rows for rows in SHOWN_ROWS if rows < shape["rows"]] + [shape["rows"]]
    rows = [["microseconds, by rows", *shown, ""]]
    for name, result in record["results"].items():
        times = times_of(result)
        rows.append([name, *(f"{times[n]:.0f}" if n in times else "" for n in shown), result["outcome"]])
    title = "{card}; {heads} heads of {head_dim} on {keys} keys, {dtype}".format(
        **record["machine"], **{"dtype": "bfloat16"} | shape
    )
    return "\n\n".join([title, table(rows), "\n".join(findings(record))])


def findings(record: dict[str, Any]) -> list[str]:
    """Return lines that say what was chosen and rejected, and why."""
    choices = record["choices"]
    results = record["results"]
    if choices["hopper_min_rows"]:
        hopper = f"`auto` runs it in place of triton from {choices['hopper_min_rows']} rows, where it passed and won"
    elif fastest(results.values(), "hopper"):
        hopper = "`auto` leaves it out: it passed, but has not beaten triton on a full chunk"
    else:
        hopper = "`auto` leaves it out, as it has not passed"
    int8 = "passed" if choices["int8_tiles"] else "has not passed"
    fp8 = f"faster than bfloat16 from {rows} rows" if (rows := choices["fp8_min_rows"]) else "not shown to be faster"
    backends = [entry["backend"] for entry in choices["attention_table"]]
    lines = [
        f"hopper: {hopper}",
        f"cuDNN: the fastest at {backends.count('cudnn')} of {len(backends)} row counts compared",
        f"the int8 kernel: {int8}",
        f"FP8 linear layers: {fp8}",
    ]
    lines += [f"{name}: {got['outcome']}: {got['detail']}" for name, got in results.items() if got["outcome"] != PASSED]
    if record.get("short"):
        lines.append("this was the short first-run trial; `specforce tune` tries every kernel and tile")
    elif untried := record.get("untried"):
        lines.append(f"{len(untried)} candidates were not tried; `specforce tune` takes them first next time")
    return lines
