"""One candidate's trial: against float64, for repeatable bits, in a graph and against the clock, in a child process."""

import math
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.testing.cases import TOLERANCES, relative_error
from ..ops.testing.cold_timer import time_kernel

PASSED = "passed"
UNAVAILABLE = "unavailable"
HUNG = "hung"
GRACE = 2  # seconds for a child to end


class Call(NamedTuple):
    label: str
    run: Callable[[], Tensor]
    expected: Tensor  # float64
    timed_as: int | None = None  # its row count, if it is to be timed
    tolerance: float = TOLERANCES[torch.bfloat16]
    repeats: int = 5  # how many repeats on a GPU must give the first call's bits
    in_graph: bool = True  # whether the engine would capture it


class Candidate(NamedTuple):
    name: str
    kernel: str
    options: dict[str, Any]  # its tiles or splits, as the record keeps them
    calls: Callable[[torch.device], Iterable[Call]]  # it is pickled, and called in the child


class Verdict(NamedTuple):
    outcome: str  # passed, unavailable, wrong, unrepeatable, crashed or hung
    detail: str
    us: dict[str, float] = {}


class UnavailableError(Exception):
    """This machine cannot run the candidate."""


@torch.inference_mode()
def examine(candidate: Candidate, device: torch.device) -> Verdict:
    """Check and time a candidate in this process, and return the verdict."""
    on_gpu = device.type == "cuda"
    times = {}
    errors = []
    last_timed = None
    for call in candidate.calls(device):
        first = call.run().clone()
        errors.append(relative_error(first, call.expected))
        if not errors[-1] <= call.tolerance:
            return Verdict("wrong", f"{call.label}: off by {errors[-1]:.1e}, where {call.tolerance:.0e} is allowed")
        for _ in range(call.repeats if on_gpu else min(call.repeats, 1)):
            again = call.run()
            if not torch.equal(again, first):
                return Verdict("unrepeatable", f"{call.label}: two calls gave different bits")
            again.fill_(math.nan)  # the next call may get this memory, and must write all of it
        if call.timed_as is not None:
            times[str(call.timed_as)] = 1e6 * time_kernel(call.run, device, 9 if on_gpu else 1)
            last_timed = call
    if on_gpu and last_timed and last_timed.in_graph:
        error = relative_error(_replayed(last_timed.run), last_timed.expected)
        if not error <= last_timed.tolerance:
            return Verdict("wrong", f"{last_timed.label}, replayed in a CUDA graph: off by {error:.1e}")
    return Verdict(PASSED, f"within {max(errors):.1e} of float64", times)


def _replayed(run: Callable[[], Tensor]) -> Tensor:
    """Capture `run` in a CUDA graph, and return its replay's result.

    A launch on another stream than the current one is missing from the graph, and leaves NaN in the result.
    """
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run()
    out.fill_(math.nan)
    graph.replay()
    torch.cuda.synchronize()
    return out


class Child:
    """A process that examines candidates in turn. It is replaced after a failure, which may have spoilt its memory.

    It is no child of `multiprocessing`, which would run the caller's main script again.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.process: subprocess.Popen[bytes] | None = None

    def examine(self, candidate: Candidate, seconds: float) -> Verdict:
        """Return the child's verdict on a candidate, within `seconds`, even if it crashes or hangs."""
        try:
            process = self.process or self._start()
            self.pipe.send((candidate, self.device, seconds))
            verdict = self.pipe.recv() if self.pipe.poll(seconds) else Verdict(HUNG, f"no result in {seconds:.0f} s")
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
            status = process.returncode or 0
            verdict = Verdict("crashed", str(signal.strsignal(-status)) if status < 0 else f"exit status {status}")
        except OSError as error:
            verdict = Verdict("crashed", f"its process did not start: {error}")
        if verdict.outcome not in (PASSED, UNAVAILABLE):
            self.close()
        return verdict

    def close(self) -> None:
        """End the process, and its work on the GPU with it."""
        if self.process:
            self.process.kill()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(GRACE)
            self.pipe.close()
            self.process = None

    def _start(self) -> "subprocess.Popen[bytes]":
        self.pipe, theirs = Pipe()
        imports = f"import sys; sys.path[:] = {list(map(str, sys.path))}; from {__name__} import serve"
        command = [sys.executable, "-c", f"{imports}; serve({theirs.fileno()})"]
        environment = os.environ | {"SPECFORCE_CACHE": os.devnull}
        with theirs:  # in a session of its own, as Ctrl-C is the parent's to handle
            self.process = subprocess.Popen(
                command, env=environment, stdout=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        return self.process


def serve(descriptor: int) -> None:
    with Connection(descriptor) as pipe, suppress(EOFError, ConnectionError):
        while True:
            candidate, device, seconds = pipe.recv()
            signal.alarm(math.ceil(seconds) + GRACE)  # so that a hang cannot outlive a parent that was killed
            try:
                if device.type == "cuda":
                    torch.cuda.set_device(device)
                verdict = examine(candidate, device)
            except UnavailableError as error:
                verdict = Verdict(UNAVAILABLE, str(error))
            except Exception as error:  # whatever stops a candidate is the finding
                verdict = Verdict("crashed", " ".join(f"{type(error).__name__}: {error}".split())[:300])
            signal.alarm(0)
            pipe.send(verdict)
