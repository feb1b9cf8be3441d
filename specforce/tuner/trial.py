"""One candidate's trial: against float64, for repeatable bits, and against the clock, all in a child process."""

import math
import multiprocessing
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..bench.cases import TOLERANCES, relative_error
from ..bench.timing import device_seconds

PASSED = "passed"
UNAVAILABLE = "unavailable"
HUNG = "hung"
GRACE = 5  # seconds for a child to end


class Call(NamedTuple):
    label: str
    run: Callable[[], Tensor]
    expected: Tensor  # float64
    timed_as: int | None = None  # its row count, if it is to be timed
    tolerance: float = TOLERANCES[torch.bfloat16]
    repeats: int = 5  # on a card, that must give the first call's bits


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
    """The trial itself, in this process."""
    on_card = device.type == "cuda"
    times = {}
    errors = []
    for call in candidate.calls(device):
        first = call.run().clone()
        errors.append(relative_error(first, call.expected))
        if not errors[-1] <= call.tolerance:
            return Verdict("wrong", f"{call.label}: off by {errors[-1]:.1e}, where {call.tolerance:.0e} is allowed")
        for _ in range(call.repeats if on_card else min(call.repeats, 1)):
            again = call.run()
            if not torch.equal(again, first):
                return Verdict("unrepeatable", f"{call.label}: two calls gave different bits")
            again.fill_(math.nan)  # the next call may get this memory, and must write all of it
        if call.timed_as is not None:
            times[str(call.timed_as)] = 1e6 * device_seconds(call.run, device, 9 if on_card else 1)
    return Verdict(PASSED, f"within {max(errors):.1e} of float64", times)


def examine_in_child(candidate: Candidate, device: torch.device, seconds: float) -> Verdict:
    """Whatever the candidate does, this returns. The child is gone by then, and its work on the card with it."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["specforce.tuner.candidates"])  # importing it must not start CUDA
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(candidate, device, seconds, sender), daemon=True)
    child.start()
    sender.close()
    try:
        if not receiver.poll(seconds):
            return Verdict(HUNG, f"no result within {seconds:.0f} s")
        with suppress(EOFError):
            return Verdict(*receiver.recv())
        child.join(GRACE)
        status = child.exitcode or 0
        return Verdict("crashed", str(signal.strsignal(-status)) if status < 0 else f"exit status {status}")
    finally:
        child.kill()
        child.join(GRACE)
        receiver.close()


def _child(candidate: Candidate, device: torch.device, seconds: float, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.alarm(math.ceil(seconds) + GRACE)  # so that a hang cannot outlive a parent that was killed
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        verdict = examine(candidate, device)
    except UnavailableError as error:
        verdict = Verdict(UNAVAILABLE, str(error))
    except Exception as error:  # whatever stops a candidate is the finding
        verdict = Verdict("crashed", " ".join(f"{type(error).__name__}: {error}".split())[:300])
    sender.send(tuple(verdict))
