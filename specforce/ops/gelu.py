"""The engine's operator for the FFN's first product with its GELU, which is the tanh form."""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import register

CPU_BLOCK = 1 << 17  # values that stay in a core's cache over several passes


@register(mutates=("out",))
def _linear_gelu(x: Tensor, weight: Tensor, bias: Tensor, out: Tensor, backend: str) -> None:
    """From x [N, width] into a dense `out`. On a card the GELU is cuBLASLt's epilogue, but for the torch backend."""
    if x.is_cuda and backend != "torch" and epilogue_is_tanh(x.device):
        torch._addmm_activation(bias, x, weight.t(), use_gelu=True, out=out)
        return
    torch.addmm(bias, x, weight.t(), out=out)
    if x.is_cpu and x.dtype == torch.float32:
        _gelu_by_sigmoid(out)
    else:
        torch.ops.aten.gelu_(out, approximate="tanh")


def _gelu_by_sigmoid(x: Tensor) -> None:
    """(1 + tanh u) / 2 is sigmoid(2u), and torch's CPU sigmoid is several times faster than its tanh."""
    slope = 2 * math.sqrt(2 / math.pi)
    offset = x.new_full((), slope)
    for block in x.view(-1).split(CPU_BLOCK):
        block.mul_(torch.addcmul(offset, block, block, value=0.044715 * slope).mul_(block).sigmoid_())


@cache
def epilogue_is_tanh(device: torch.device) -> bool:
    """Torch does not promise which GELU its private operator has (on a CPU it is the erf form), so ask it."""
    x = torch.arange(-128, 128, dtype=torch.float32, device=device).view(16, 16) / 32  # exact in TF32 too
    identity = torch.eye(16, dtype=torch.float32, device=device)
    got = torch._addmm_activation(x.new_zeros(16), x, identity, use_gelu=True)
    tanh, erf = ((got - F.gelu(x, approximate=form)).abs().mean() for form in ("tanh", "none"))
    return bool(tanh < erf / 2)
