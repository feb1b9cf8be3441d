"""The FFN's first product with its GELU, which is the tanh form."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def linear_gelu(layer: nn.Linear, x: Tensor, fuse: bool) -> Tensor:
    """For x [1, N, width]. With `fuse`, a card runs the GELU in cuBLASLt's epilogue and saves a pass over N rows."""
    if fuse and x.is_cuda and epilogue_is_tanh(x.device):
        return torch._addmm_activation(layer.bias, x[0], layer.weight.t(), use_gelu=True)[None]
    return F.gelu(layer(x), approximate="tanh")


@cache
def epilogue_is_tanh(device: torch.device) -> bool:
    """Torch does not promise which GELU its private operator has (on a CPU it is the erf form), so ask it."""
    x = torch.arange(-128, 128, dtype=torch.float32, device=device).view(16, 16) / 32  # exact in TF32 too
    identity = torch.eye(16, dtype=torch.float32, device=device)
    got = torch._addmm_activation(x.new_zeros(16), x, identity, use_gelu=True)
    tanh, erf = ((got - F.gelu(x, approximate=form)).abs().mean() for form in ("tanh", "none"))
    return bool(tanh < erf / 2)
