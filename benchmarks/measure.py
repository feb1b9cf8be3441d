"""The device that the suites measure, and its own peaks to hold a kernel against."""

from functools import cache
from typing import Any

import torch

from specforce import Pipeline
from specforce.bench.runs import Run
from specforce.models.families import family_of
from specforce.ops.testing.timing import device_seconds

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_CARD = DEVICE.type == "cuda"


@cache
def peaks(rehearse: bool) -> dict[str, float]:
    """A large matmul's TFLOP/s (bfloat16 on a GPU, float32 on a CPU), and a copy's GB/s read and written."""
    n, dtype = (8192, torch.bfloat16) if ON_CARD else (1536, torch.float32)
    n = 64 if rehearse else n
    a, b = torch.randn(2, n, n, device=DEVICE, dtype=dtype)
    elements = 1 << 28 if ON_CARD else 1 << 26
    source = torch.randn(1024 if rehearse else elements, device=DEVICE)
    copy = torch.empty_like(source)
    return {
        "tflops": 2 * n**3 / device_seconds(lambda: a @ b, DEVICE, 5) / 1e12,
        "gbps": 2 * source.nbytes / device_seconds(lambda: copy.copy_(source), DEVICE, 5) / 1e9,
    }


def dense_run(model: Any, frames: int, size: tuple[int, int]) -> Run:
    """Four steps on one video, with LongLive's window."""
    pipe = Pipeline(model, family_of(model).default, "random weights")
    return Run(pipe, torch.full((1, frames, size[0] // 2, size[1] // 2), 4))
