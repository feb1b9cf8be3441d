"""Timing each operator call of one chunk on a real device.

The chunk runs twice. The first run is the real one, with its CUDA graphs, and gives the chunk's time and each kernel's.
A graph's replay does not say which operator a kernel belongs to. So the second run is eager and traced, and serves only
to divide each kernel's time among the calls that launch it. On a CPU, a "kernel" is an outermost operator.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType

from ...models.family import Decoder
from ...ops.testing import timing
from ...pipeline.decoding import decoded
from ..runs import Run
from .tracing import GENERATOR, Call, tracing
from .work import Work

MAX_NAME = 200  # characters of a kernel's name. cuBLAS's and torch's templates can have thousands


class NoKernelTimesError(RuntimeError):
    """torch's profiler has run, and has seen no kernel."""


class Measurement(NamedTuple):
    chunk_ms: float
    calls: list[tuple[Call, float]]  # each with its ms


def measure_chunk(run: Run, decoder: Decoder | None) -> Measurement:
    """Time the last chunk of a run, with its decoding."""
    device = run.model.device
    with _last_chunk(run, decoder) as chunk:
        seconds, profiler = timing.profiled(chunk, device)
    totals = kernel_totals(profiler.events(), device)
    if not sum(totals.values()):
        causes = "Nsight may be holding CUPTI, or this machine may not allow it"
        raise NoKernelTimesError(f"torch's profiler gave no kernel times on {device}: {causes}")

    with _last_chunk(run, decoder) as chunk, tracing(device) as calls:
        _, profiler = timing.profiled(chunk, device)
    return Measurement(1e3 * seconds, divide(totals, profiler.events(), calls, device))


def mark_for_nsight(run: Run, decoder: Decoder | None) -> None:
    """Run the last chunk between cudaProfilerStart and cudaProfilerStop, once everything has been captured."""
    with _last_chunk(run, decoder) as chunk:
        chunk()
    with _last_chunk(run, decoder) as chunk, torch.cuda.device(run.model.device), torch.cuda.profiler.profile():
        timing.timed(run.model.device, chunk)


def kernel_totals(events: Iterable[Any], device: torch.device) -> dict[str, float]:
    """Return the ms of each kernel, by name."""
    totals: dict[str, float] = defaultdict(float)
    for event in events:
        if device.type == "cuda":
            is_kernel = event.device_type == DeviceType.CUDA and not event.is_user_annotation
        else:
            is_kernel = _outermost_operator(event) is event
        if is_kernel:
            totals[event.name] += event.time_range.elapsed_us() / 1e3
    return totals


def divide(
    totals: dict[str, float], traced_events: Iterable[Any], calls: dict[str, Call], device: torch.device
) -> list[tuple[Call, float]]:
    """Give each call its share of the kernels' totals, in proportion to their times in the traced run."""
    traced_us: dict[str, Counter[str]] = defaultdict(Counter)  # by kernel, and then by the call's label
    for event in traced_events:
        if event.name in calls and event.device_type == DeviceType.CPU:
            for kernel, us in _kernels_in(event, device):
                traced_us[kernel][event.name] += us

    ms = dict.fromkeys(calls, 0.0)
    unclaimed = []
    for kernel, total in totals.items():
        if traced_total := traced_us[kernel].total():
            for label, us in traced_us[kernel].items():
                ms[label] += total * us / traced_total
        elif device.type == "cuda":  # on a CPU it is a view or an allocation, which counts among the gaps
            unclaimed.append((Call(GENERATOR, None, Work(kernel[:MAX_NAME], "", 0, 0)), total))
    return [(call, ms[label]) for label, call in calls.items()] + unclaimed


def _kernels_in(event: Any, device: torch.device) -> Iterator[tuple[str, Any]]:
    """Yield the name and the microseconds of each kernel of a traced call."""
    if device.type == "cuda":
        yield from ((kernel.name, kernel.duration) for kernel in event.kernels)
        for child in event.cpu_children:
            yield from _kernels_in(child, device)
    elif operator := _outermost_operator(event):
        yield operator.name, sum(child.time_range.elapsed_us() for child in event.cpu_children)


def _outermost_operator(event: Any) -> Any:
    """Return the outermost operator among an event and those around it; None if there is none."""
    outermost = None
    while event is not None:
        if "::" in event.name:
            outermost = event
        event = event.cpu_parent
    return outermost


@contextmanager
def _last_chunk(run: Run, decoder: Decoder | None) -> Iterator[Callable[[], object]]:
    """Run all chunks but the last, and yield a function that runs that one. The decoder joins one chunk before it."""
    earlier = run.frames // run.window.chunk - 1
    with closing(run.chunks()) as generated:
        for _ in range(earlier - 1):
            next(generated)
        chunks = generated if decoder is None else decoded(generated, decoder, run.model.device, live=True)
        if earlier:
            next(chunks)
        yield lambda: next(chunks)
