"""A tuning record as text."""

from typing import Any

from ..bench.report import table
from .choices import fastest, times_of
from .trial import PASSED

SHOWN_ROWS = (64, 128, 512, 2048)


def as_text(record: dict[str, Any]) -> str:
    shape = record["shape"]
    shown = [rows for rows in SHOWN_ROWS if rows < shape["rows"]] + [shape["rows"]]
    rows = [["microseconds, by rows", *shown, ""]]
    for name, result in record["results"].items():
        times = times_of(result)
        rows.append([name, *(f"{times[n]:.0f}" if n in times else "" for n in shown), result["outcome"]])
    title = (
        f"{record['machine']['card']}; {shape['heads']} heads of {shape['head_dim']} on {shape['keys']} keys, bfloat16"
    )
    return "\n\n".join([title, table(rows), "\n".join(findings(record))])


def findings(record: dict[str, Any]) -> list[str]:
    """What was chosen and rejected, and why."""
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
