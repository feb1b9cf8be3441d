"""A device's peak rates, stated or measured, and the least time that they allow a kernel."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from .. import ops
from ..jobs.environment import device_name
from ..ops.linear import quantise_rows_torch, tensor_core_problem
from ..ops.testing.cold_timer import time_call
from .profiler.work import Work

PEAK_ROUNDS = 8  # the fastest round counts, since a peak is what an undisturbed device can do


class Peaks(NamedTuple):
    """A device's peak rates, without sparsity. docs/estimates.md gives the sources of the stated ones."""

    name: str  # as torch reports it
    tflops: float  # bfloat16 and float16, or the dtype that was measured
    eight_bit_tflops: float | None  # FP8; None if the device has no such tensor cores
    terabytes_a_second: float

    def bound_ms(self, work: Work) -> float:
        """Return the roofline time: the longer of doing the FLOPs and of moving the bytes."""
        tflops = self.eight_bit_tflops if work.bits == 8 and self.eight_bit_tflops else self.tflops
        return max(work.flops / tflops, work.bytes / self.terabytes_a_second) / 1e9


GPUS = {
    "h100": Peaks("NVIDIA H100 80GB HBM3", 989, 1979, 3.35),
    "h200": Peaks("NVIDIA H200", 989, 1979, 4.8),
    "b200": Peaks("NVIDIA B200", 2250, 4500, 8.0),
    "a100": Peaks("NVIDIA A100-SXM4-80GB", 312, None, 2.039),
}
DEFAULT_GPU = "h100"


def stated_peaks(gpu: str, precision: str, attention: str) -> Peaks:
    """Return the rates of a GPU that `--card` names, if it can run such arithmetic."""
    if gpu not in GPUS:
        raise ValueError(f"--card must be one of {', '.join(GPUS)}; got {gpu!r}")
    if attention in ("hopper", "int8") and gpu not in ("h100", "h200"):
        raise ValueError(f"--card cannot apply: the {attention} kernel needs a Hopper GPU; got {gpu}")
    if precision == "fp8" and GPUS[gpu].eight_bit_tflops is None:
        raise ValueError(f"--card cannot apply: the {gpu} has no FP8 tensor cores")
    return GPUS[gpu]


def measured_peaks(device: torch.device, dtype: torch.dtype, side: int | None = None) -> Peaks:
    """Time a large matmul and a large copy.

    side:  the matrices' side. A small one makes both quick, and their rates meaningless
    """
    side = side or (8192 if device.type == "cuda" else 1024)
    generator = torch.Generator(device).manual_seed(0)
    a, b = torch.randn((2, side, side), generator=generator, device=device, dtype=dtype)

    def rate(amount: int, call: Callable[[], object]) -> float:
        return amount / min(time_call(call, device)[0] for _ in range(PEAK_ROUNDS)) / 1e12

    tflops = rate(2 * side**3, partial(torch.mm, a, b.T, out=torch.empty_like(a)))
    if device.type == "cpu":  # on a CPU, convolutions run in another library, which can be twice as fast
        channels = side // 8
        pictures = a.view(1, -1, 64, channels)
        weight = b.flatten()[: 9 * channels**2].view(channels, 3, 3, channels).movedim(3, 1)
        tflops = max(tflops, rate(18 * channels * pictures.numel(), partial(ops.conv2d, pictures, weight)))

    eight_bit_tflops = None
    if tensor_core_problem(b, dtype) is None:
        weight, scales = quantise_rows_torch(b, gelu=False)
        operands = *quantise_rows_torch(a[None], gelu=False), weight, scales.T, a[0]
        eight_bit_tflops = rate(2 * side**3, partial(ops.scaled_linear, *operands))

    source = a.float().repeat(4 if device.type == "cuda" else 64, 1)  # far larger than the last-level cache
    terabytes_a_second = rate(2 * source.nbytes, partial(source.clone().copy_, source))
    return Peaks(device_name(device), tflops, eight_bit_tflops, terabytes_a_second)
