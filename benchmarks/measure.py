"""The device that the suites measure, and its measured peak rates to compare a kernel with."""

from functools import cache
from typing import Any

import torch

from specforce import Pipeline
from specforce.bench.roofline import Peaks, measured_peaks
from specforce.bench.runs import Run
from specforce.models.families import family_of

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"


@cache
def peaks(rehearse: bool) -> Peaks:
    """Return the rates of a large matmul (bfloat16 on a GPU, float32 on a CPU) and of a large copy."""
    return measured_peaks(DEVICE, torch.bfloat16 if ON_GPU else torch.float32, side=64 if rehearse else None)


def dense_run(model: Any, frames: int, size: tuple[int, int]) -> Run:
    """Return a run of four steps on one video, with LongLive's window."""
    pipe = Pipeline(model, family_of(model).default, "random weights")
    return Run(pipe, torch.full((1, frames, size[0] // 2, size[1] // 2), 4))
