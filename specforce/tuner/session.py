"""Trying candidates in turn within a time budget: all of them for `specforce tune`, and three before a first video."""

import sys
import time
import warnings
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import torch

from ..ops import tuning
from ..ops.attention import choice, hopper
from ..ops.tuning import Measurement, Shape
from ..utils.files import claimed, write_json
from .choices import Result, choose
from .trial import GRACE, HUNG, PASSED, Candidate, Child

CANDIDATE_SHARE = 1 / 3  # of the budget: the most that one candidate may take, compiling included
TRIAL_SECONDS = 30
Gpu = tuple[str, int]  # a name and a count of SMs


def tune(candidates: list[Candidate], shape: Shape, device: torch.device, gpu: Gpu, seconds: float) -> Generator:
    """Yield the record after each candidate. It is saved each time, once any candidate has run to its end.

    Earlier results for this shape stay until they are measured again, and the candidates that have none come first.
    """
    path = tuning.record_path(gpu[0])
    path.parent.mkdir(parents=True, exist_ok=True)
    with claimed(path):
        tuning.check_replaceable(path)
        tuning.UNSAVED.pop(path, None)
        try:
            earlier = [m.results for m in _read(gpu) if m.shape == shape and not m.stored.get("short")]
        except ValueError:
            _tell(f"replacing {path}, which is damaged")
            path.unlink()
            earlier = []
        names = [candidate.name for candidate in candidates]
        results = {name: result for found in earlier for name, result in found.items() if name in names}
        queue = sorted(candidates, key=lambda candidate: candidate.name in results)
        for name, result in _examine(queue, device, seconds, seconds * CANDIDATE_SHARE):
            results[name] = result
            record = _record(gpu, shape, candidates, results, short=False)
            if any_finished(results):
                write_json(path, record)
                _apply()
            yield record


def tune_once(device: torch.device, dtype: torch.dtype, heads: int, head_dim: int, rows: int, keys: int) -> None:
    """Find out in at most 30 s where `auto` should run the Hopper kernel on this GPU, and save that.

    The trial attends from `rows` queries to `keys` keys. It returns at once where that kernel cannot run, or where the
    record has this dtype and head width at half of this much work or more. A trial that ran out of time, or in which no
    candidate ran to its end, is not saved: it applies to this process only.
    """
    gpu = tuning.describe_gpu(device)
    if gpu is None or dtype.itemsize != 2 or head_dim not in hopper.HEAD_DIMS or hopper.device_problem(device):
        return
    shape = Shape(heads, head_dim, keys, rows, str(dtype).removeprefix("torch."))
    for known in (measurement.shape for measurement in _read(gpu)):
        if (known.dtype, known.head_dim) == (shape.dtype, head_dim) and 2 * known.work >= shape.work:
            return
    from .candidates import few_candidates  # it needs Triton

    _tell(f"Trying the attention kernels on {gpu[0]}, once, for at most {TRIAL_SECONDS} s")
    candidates = few_candidates(shape, device, gpu[1])
    results = dict(_examine(candidates, device, TRIAL_SECONDS - GRACE, TRIAL_SECONDS))
    path = tuning.record_path(gpu[0])
    try:
        if len(results) < len(candidates):
            raise ValueError("it ran out of time; `specforce tune` takes longer")
        if not any_finished(results):
            raise ValueError("no kernel ran")
        path.parent.mkdir(parents=True, exist_ok=True)
        with claimed(path):
            tuning.check_replaceable(path)
            write_json(path, _record(gpu, shape, candidates, results, short=True))
    except (ValueError, OSError) as error:
        cure = "; set SPECFORCE_CACHE to a writable folder" if isinstance(error, OSError) else ""
        _tell(f"  the result serves this process alone ({error}){cure}")
        tuning.UNSAVED[path] = _record(gpu, shape, candidates, results, short=True)
    _apply()


def any_finished(results: dict[str, Result]) -> bool:
    """Return whether any candidate ran to its end. If none did, the machine is at fault: it may lack a C compiler."""
    return any(result["outcome"] in (PASSED, "wrong", "unrepeatable") for result in results.values())


def _examine(queue: list[Candidate], device: torch.device, seconds: float, limit: float) -> Iterator[tuple[str, Any]]:
    """Yield each candidate's name and result, until `seconds` are up. One candidate may take `limit` seconds."""
    deadline = time.monotonic() + seconds
    if device.type == "cuda" and device.index is None:  # the child's current GPU need not be ours
        device = torch.device("cuda", torch.cuda.current_device())
    with closing(Child(device)) as child:
        for number, candidate in enumerate(queue, 1):
            left = deadline - time.monotonic()
            if left <= 0:
                return
            _tell(f"{number} of {len(queue)}, {left:.0f} s left: {candidate.name}")
            verdict = child.examine(candidate, min(limit, left))
            if verdict.outcome == HUNG and left < limit:  # it did not get its time, so nothing is known
                return
            _tell(f"  {verdict.outcome}: {verdict.detail}")
            yield candidate.name, {"kernel": candidate.kernel, "options": candidate.options, **verdict._asdict()}


def _record(gpu: Gpu, shape: Shape, candidates: list[Candidate], results: dict[str, Result], short: bool) -> Any:
    measurement = {
        "machine": tuning.machine(*gpu),
        "shape": shape._asdict(),
        "short": short,
        "choices": choose(results.values(), shape),
        "results": results,
        "untried": [candidate.name for candidate in candidates if candidate.name not in results],
    }
    return tuning.with_measurement(tuning.record_path(gpu[0]), measurement)


def _read(gpu: Gpu) -> list[Measurement]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they would only say to tune
        return tuning.read_record(*gpu)


def _apply() -> None:
    tuning.tuning_for.cache_clear()
    choice.choose.cache_clear()


def _tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
