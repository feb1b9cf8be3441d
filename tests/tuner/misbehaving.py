"""Candidates for the tuner that behave, or do not. A child process imports them by name."""

import itertools
import os
import signal
import time
from functools import partial

import torch

from specforce.tuner.trial import Call, Candidate, UnavailableError


def calls(behaviour, device):
    x = torch.arange(1.0, 9.0, device=device)
    count = itertools.count()
    if behaviour == "hangs":
        time.sleep(600)
    if behaviour == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    if behaviour == "is absent":
        raise UnavailableError("no such GPU")
    runs = {
        "works": lambda: 2 * x,
        "raises": lambda: x.view(3, 3),
        "lies": lambda: 2.1 * x,
        "gives NaN": lambda: x * torch.nan,
        "wavers": lambda: 2 * x + 1e-4 * next(count),
    }
    yield Call("a fine call", lambda: 2 * x, 2 * x.double(), timed_as=1)
    yield Call("the next call", runs[behaviour], 2 * x.double())


def one_that(behaviour):
    return Candidate(
        behaviour,
        "triton few",
        {"rows": 64, "keys": 64, "warps": 4, "stages": 3, "resident": 1},
        partial(calls, behaviour),
    )
