"""`specforce profile --op`: check one op against float64, time it, and say whether an edit has helped."""

import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import torch

from ...jobs.environment import backend_name, device_name, versions
from ...ops.testing.cases import Case, find_case, kernel_cases
from ...ops.testing.timing import standard_error
from ...ops.tuning import kernel_source_hash
from ...utils.memory import default_device, usable_device
from ...utils.report import Report, fitted, titled_table
from ..comparing import STANDARD_ERRORS, verdict
from ..roofline import measured_peaks
from .text import peaks_text
from .work import Work

FORMAT = "specforce-op-profile"
OWN_CHECKOUT = Path(__file__).resolve().parents[3]
WORKER = Path(__file__).with_name("op_worker.py")
SECONDS = 2  # of timing, for each version
MIN_TURNS = 5  # a turn runs each version twice
MAX_STRETCH = 5  # a comparison that is noisier than LEAST_NOISE may take so many times SECONDS
LEAST_NOISE = {"cuda": 0.02, "cpu": 0.10}  # two processes can differ by so much on the same code
MEDIAN_ERROR = 1.253 * 1.483  # from the median absolute deviation to the standard error of a median, times sqrt(n)


def profile_op(
    op: str,
    *,
    against: str | os.PathLike[str] | None = None,
    shape: str | None = None,
    rows: int | None = None,
    batch: int | None = None,
    dtype: torch.dtype | None = None,
    backend: str = "auto",
    device: torch.device | str | None = None,
) -> Report:
    """Check one kernel case against float64, and time it from a cold L2. A wrong result gets no time.

    op:       an op's name, such as "residual_norm", or a form of it, such as "active_attention.ranges"
    against:  another checkout of specforce. Both versions are then timed in turns, and the report has a `verdict`
    shape:    that of `kernel_cases`; by default "wan-1.3b" on a GPU and "small" on a CPU
    rows:     the active rows of each video; by default a whole chunk
    """
    device = usable_device(device or default_device())
    shape = shape or ("wan-1.3b" if device.type == "cuda" else "small")
    given = {"rows": rows, "batch": batch, "dtype": dtype}
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    case = find_case(kernel_cases(shape, **changes), op)
    if backend != "auto" and (problem := case.problem(backend, device)):
        raise ValueError(f"backend {backend} cannot run {case.op}: {problem}")
    checkouts = {"this": OWN_CHECKOUT}
    if against is not None:
        checkouts["other"] = Path(against).expanduser().resolve()
        if not (checkouts["other"] / "specforce" / "__init__.py").is_file():
            raise ValueError(f"--against must be a checkout of specforce, with specforce/__init__.py; got {against}")

    if dtype is not None:
        changes["dtype"] = str(dtype).removeprefix("torch.")
    request = {"case": case.id, "shape": shape, "changes": changes, "backend": backend, "device": str(device)}
    figures: dict[str, Any] = {"format": FORMAT, "version": 1, "versions": versions(), "device": device_name(device)}
    figures |= {"case": case.id, "backend": backend_name(backend), "kernels": []}
    figures["dtype"] = str(case.dtype).removeprefix("torch.")
    with ExitStack() as stack:
        workers = {side: stack.enter_context(_started(path, request)) for side, path in checkouts.items()}
        greetings = {side: worker.reply() for side, worker in workers.items()}
        if any(greeting["shapes"] != greetings["this"]["shapes"] for greeting in greetings.values()):
            raise ValueError(f"{against} has other inputs for {case.id}, so their times cannot be compared")
        if len({greeting["loaded_extension"] for greeting in greetings.values()}) > 1:
            cure = "run `python setup.py build_ext --inplace` in the other, or pass --backend triton"
            raise ValueError(f"only one checkout has built the CUDA extension, so they would run other kernels: {cure}")
        figures["inputs"] = greetings["this"]["shapes"]
        figures["checks"] = [{"name": f"{side} checkout", **each["check"]} for side, each in greetings.items()]
        if not all(check["ok"] for check in figures["checks"]):
            return Report(figures, _as_text)
        seconds = _time_in_turns(workers, LEAST_NOISE[device.type])

    peaks = measured_peaks(device, case.dtype)
    bound_ms = peaks.bound_ms(Work(case.op, "", case.flops, case.bytes, 8 if case.has_8_bits else 16))
    figures |= {"peaks": peaks._asdict(), "rounds": len(seconds["this"])}
    figures["kernels"] = [_row(case, seconds["this"], bound_ms)]
    if against is not None:
        kernels = kernel_source_hash(checkouts["other"] / "specforce", with_cuda=True)
        other = {"checkout": str(against), "versions": versions() | {"kernels": kernels}}
        figures["against"] = other | _row(case, seconds["other"], bound_ms)
        figures |= judge(seconds["other"], seconds["this"], LEAST_NOISE[device.type])
    return Report(figures, _as_text)


def judge(old: list[float], new: list[float], least_noise: float) -> dict[str, Any]:
    """Compare times that were taken in the order A B B A. In such a turn, drift and going first favour neither."""
    ratios = [after / before for before, after in zip(old, new, strict=True)]
    logs = [math.log(first * second) / 2 for first, second in zip(ratios[::2], ratios[1::2], strict=True)]
    middle = statistics.median(logs)
    error = MEDIAN_ERROR * statistics.median(abs(log - middle) for log in logs) / math.sqrt(len(logs))
    noise = max(math.expm1(STANDARD_ERRORS * error), least_noise)
    return {"change": math.expm1(middle), "noise": noise, "verdict": verdict(math.exp(-middle), noise)}


class _Worker:
    def __init__(self, checkout: Path, process: "subprocess.Popen[str]", errors: IO[str]) -> None:
        self._checkout = checkout
        self._process = process
        self._errors = errors

    def reply(self) -> Any:
        assert self._process.stdout is not None
        if line := self._process.stdout.readline():
            return json.loads(line)
        status = self._process.wait()
        self._errors.seek(0)
        cause = self._errors.read().strip().rpartition("\n")[2] or f"exit status {status}"
        raise ValueError(f"the op does not run in {self._checkout}: {cause}")

    def time_once(self) -> float:
        print(file=self._process.stdin, flush=True)
        return self.reply()


@contextmanager
def _started(checkout: Path, request: dict[str, Any]) -> Iterator[_Worker]:
    """Run a checkout in a process of its own, as two versions cannot register the same operators in one."""
    command = [sys.executable, str(WORKER), str(checkout), json.dumps(request)]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        try:
            yield _Worker(checkout, process, errors)
        finally:
            process.kill()


def _time_in_turns(workers: dict[str, _Worker], least_noise: float) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {side: [] for side in workers}

    def is_noisy() -> bool:
        return "other" in seconds and judge(seconds["other"], seconds["this"], least_noise)["noise"] > least_noise

    usual_seconds = SECONDS * len(workers)
    began = time.monotonic()
    for turn in itertools.count(1):
        for side in (*workers, *reversed(workers)):
            seconds[side].append(workers[side].time_once())
        elapsed = time.monotonic() - began
        if turn < MIN_TURNS or elapsed <= usual_seconds:
            continue
        if elapsed > MAX_STRETCH * usual_seconds or not is_noisy():
            break
    return seconds


def _row(case: Case, seconds: list[float], bound_ms: float) -> dict[str, Any]:
    ms = [1e3 * each for each in seconds]
    median = statistics.median(ms)
    name, _, shape = case.id.partition("/")
    work = {"name": name, "shape": shape, "calls": 1, "flops": case.flops, "bytes": case.bytes}
    return work | {"ms": median, "ms_error": standard_error(ms), "bound_ms": bound_ms, "lost_ms": median - bound_ms}


def _as_text(report: dict[str, Any]) -> str:
    heading = f"{report['case']}, backend {report['backend']}, on {report['device']}"
    inputs = ", ".join(f"{name} {'x'.join(map(str, shape))}" for name, shape in report["inputs"].items())
    heading += f"\n{report['dtype']}; {inputs}"
    if not report["kernels"]:
        wrong = [f"WRONG in {check['name']}: {check['problem']}" for check in report["checks"] if not check["ok"]]
        return fitted("\n".join([heading, *wrong, "A wrong result is not timed."]))

    timed = [*report["kernels"], *([report["against"]] if "against" in report else [])]
    rows = []
    for check, row in zip(report["checks"], timed, strict=True):
        rates = {"TFLOP/s": row["flops"] / row["ms"] / 1e9 or None, "GB/s": row["bytes"] / row["ms"] / 1e6}
        times = {"ms": row["ms"], "bound ms": row["bound_ms"], "lost ms": row["lost_ms"]}
        rows.append((check["name"], {"error against float64": f"{check['error']:.1e}", **times, **rates}))
    heading += f"\nthe median of {report['rounds']} rounds; measured peaks: {peaks_text(report['peaks'])}"
    parts = [fitted(heading), titled_table("", rows)]
    if "verdict" in report:
        change = f"this checkout's time is {report['change']:+.1%}, and the noise is {report['noise']:.1%}"
        parts.append(f"{report['verdict']}: {change}")
    return "\n\n".join(parts)
