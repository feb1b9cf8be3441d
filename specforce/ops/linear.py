"""The one route of every linear layer. A plain `nn.Linear` or `Fp8Linear` is fused, and anything else is called."""

import math
from collections.abc import Callable
from functools import cache
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from .fp8 import OPS, Fp8Linear, Fp8Rows
from .registry import register

CPU_BLOCK = 1 << 17  # values that stay in a core's cache over several passes
Allocate = Callable[[int, int], Tensor]  # a dense [rows, width] for a result
LinearInput = Tensor | Fp8Rows  # quantised already only for a layer that `takes_fp8`


def has_hooks(module: nn.Module) -> bool:
    """Whether a call would run more than its class's `forward`."""
    own = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return bool(own or every_module._global_forward_hooks or every_module._global_forward_pre_hooks)


def is_plain(layer: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether the layer is no more than its weight and bias: not swapped, wrapped, quantised or hooked."""
    if type(layer) is not nn.Linear or has_hooks(layer):
        return False
    return type(layer.weight) is nn.Parameter and layer.bias is not None


def takes_fp8(layer: nn.Module | None) -> TypeGuard[Fp8Linear]:
    """Whether the kernel that makes this layer's input may quantise it too."""
    return type(layer) is Fp8Linear and not has_hooks(layer)


def linear(layer: nn.Module, x: LinearInput, backend: str, allocate: Allocate | None = None) -> Tensor:
    """`layer(x)` for rows [1, N, width]. A plain layer writes into memory from `allocate`, if that is given."""
    if takes_fp8(layer):
        rows = x if isinstance(x, Fp8Rows) else Fp8Rows(*OPS.quantise_rows.default(x, False, backend))
        return layer.multiply(rows, backend)
    assert isinstance(x, Tensor)
    if allocate is None or not is_plain(layer):
        return layer(x)
    out = allocate(x.shape[1], layer.out_features)
    return torch.addmm(layer.bias, x[0], layer.weight.t(), out=out)[None]


def linear_gelu(
    layer: nn.Module, x: LinearInput, backend: str, allocate: Allocate, feeds: nn.Module | None = None
) -> LinearInput:
    """The same, followed by the tanh form of GELU, in the form that the layer it `feeds` takes."""
    if takes_fp8(feeds):
        return Fp8Rows(*OPS.quantise_rows.default(linear(layer, x, backend, allocate), True, backend))
    if not is_plain(layer):
        return F.gelu(linear(layer, x, backend), approximate="tanh")
    assert isinstance(x, Tensor)
    out = allocate(x.shape[1], layer.out_features)
    OPS.linear_gelu.default(x[0], layer.weight, layer.bias, out, backend)
    return out[None]


def linear_float32(layer: nn.Linear, x: Tensor, dtype: torch.dtype) -> Tensor:
    """From float32 to float32. A plain layer computes in it too; any other is called in `dtype`, the model's."""
    if not is_plain(layer):
        return layer(x.to(dtype)).float()
    return F.linear(x, layer.weight.float(), layer.bias.float())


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
