"""Linear layers as a pass runs them: in the model's dtype or in FP8, and with their activation.

FP8 has e4m3 values and a float32 scale for each row, so a row's result does not depend on the others in its pass.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from .backends import arch_of, like_first, register
from .norm import residual_norm_torch
from .tuning import tuning_for

OPS = torch.ops.specforce
E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
LEAST_PEAK = 1e-12  # the floor on a row's largest magnitude, so that a row of zeros has a scale too


class Fp8Rows(NamedTuple):
    values: Tensor  # e4m3 [B, N, width]
    scales: Tensor  # float32 [B, N, 1]


class Fp8Linear(nn.Module):
    """An FP8 linear layer with a scale for each output channel and each input row. Its result has the bias's dtype."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        values, scales = quantise_rows_torch(layer.weight.detach(), gelu=False)
        self.weight = nn.Parameter(values, requires_grad=False)
        self.weight_scale = nn.Parameter(scales.view(1, -1), requires_grad=False)
        self.bias = layer.bias

    def forward(self, x: Tensor) -> Tensor:
        rows = Fp8Rows(*OPS.quantise_rows.default(x.reshape(1, -1, self.in_features), False, "auto"))
        return self.multiply(rows, "auto").view(*x.shape[:-1], self.out_features)

    def multiply(self, rows: Fp8Rows, backend: str) -> Tensor:
        return OPS.scaled_linear.default(*rows, self.weight, self.weight_scale, self.bias, backend)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Fp8Linear":
        """Move or cast the layer. The weight and its scales pass through as integers, so that a cast leaves them."""
        self.weight.data = self.weight.data.view(torch.uint8)
        self.weight_scale.data = self.weight_scale.data.view(torch.int32)
        try:
            return super()._apply(fn, recurse)
        finally:
            self.weight.data = self.weight.data.view(E4M3)
            self.weight_scale.data = self.weight_scale.data.view(torch.float32)


def tensor_core_problem(weight: Tensor, dtype: torch.dtype) -> str | None:
    """Return why a matmul with this weight cannot use FP8 tensor cores; None if it can."""
    if not weight.is_cuda:
        return f"the model is on {weight.device}"
    if torch.cuda.get_device_capability(weight.device) < (8, 9):
        return f"{torch.cuda.get_device_name(weight.device)} has none"
    if dtype != torch.bfloat16:
        return f"they need a bfloat16 model; got {dtype}"
    if any(size % 16 for size in weight.shape):
        return f"they need widths that are multiples of 16; got {list(weight.shape)}"
    return tuning_for(weight.device).problem("linear fp8")


def stream_problem(device: torch.device) -> str | None:
    """Return why FP8 matmuls must stay on the default stream, and so out of CUDA graphs; None if they need not."""
    if device.type == "cuda" and arch_of(device) == 89 and torch.__version__ < "2.12":
        return "on sm_89, torch before 2.12 launches FP8 products on the default stream (pytorch/pytorch#177651)"
    return None


def _fake_rows(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=E4M3), x.new_empty((*x.shape[:2], 1), dtype=torch.float32)


@register(_fake_rows, kernel="quantise_rows")
def quantise_rows_torch(x: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    """Quantise each row of x, or of its GELU rounded to its dtype, and return the fields of `Fp8Rows`.

    The rows of a weight are its output channels.
    """
    x = (F.gelu(x, approximate="tanh") if gelu else x).float()
    peaks = x.abs().amax(-1, keepdim=True).clamp_min(LEAST_PEAK)
    values = (x * (E4M3_MAX / peaks)).clamp(-E4M3_MAX, E4M3_MAX)
    return values.to(E4M3).contiguous(), (peaks / E4M3_MAX).contiguous()


@register(lambda x, *_: (like_first(x), *_fake_rows(x)), kernel="residual_norm_fp8")
def _residual_norm_fp8(
    x: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    segments: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `residual_norm`, and return the total and then the norm as the fields of `Fp8Rows`."""
    total, normed = residual_norm_torch(x, update, gate, weight, bias, segments, eps)
    return total, *quantise_rows_torch(normed, gelu=False)


@register(lambda x, x_scales, weight, weight_scales, bias, backend: bias.new_empty((*x.shape[:2], weight.shape[0])))
def _scaled_linear(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor, backend: str
) -> Tensor:
    """Multiply `Fp8Rows` by an e4m3 weight [outputs, width] with scales [1, outputs]. Return [B, N, outputs]."""
    if backend == "torch" or x.numel() == 0 or tensor_core_problem(weight, bias.dtype):
        product = F.linear(x.float(), weight.float())  # the reference implementation: float32, rounded once
        return torch.addcmul(bias, product * x_scales, weight_scales).to(bias.dtype)
    if (problem := stream_problem(x.device)) and torch.cuda.current_stream() != torch.cuda.default_stream():
        raise RuntimeError(f"{problem}; use that stream and no CUDA graph, or upgrade torch")
    # Fast accumulation keeps 13 bits of each sum. That costs 0.1 to 0.5 %, where rounding the operands costs 3.7 %.
    operands = x.flatten(0, 1), weight.t(), x_scales.flatten(0, 1), weight_scales, bias
    return torch._scaled_mm(*operands, out_dtype=bias.dtype, use_fast_accum=True).unflatten(0, x.shape[:2])


quantise_rows = partial(OPS.quantise_rows, backend="auto")
residual_norm_fp8 = partial(OPS.residual_norm_fp8, segments=None, eps=1e-6, backend="auto")
scaled_linear = partial(OPS.scaled_linear, backend="auto")
CPU_BLOCK = 1 << 17  # values that stay in a core's cache over several passes
Allocate = Callable[[int, int], Tensor]  # allocates a contiguous [rows, width] for a result
LinearInput = Tensor | Fp8Rows  # quantised already only for a layer that `takes_fp8`


def has_hooks(module: nn.Module) -> bool:
    """Return whether calling the module would run more than its class's `forward`."""
    own = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return bool(own or every_module._global_forward_hooks or every_module._global_forward_pre_hooks)


def is_plain(layer: nn.Module) -> TypeGuard[nn.Linear]:
    """Return whether the layer is no more than its weight and bias: not swapped, wrapped, quantised or hooked."""
    if type(layer) is not nn.Linear or has_hooks(layer):
        return False
    return type(layer.weight) is nn.Parameter and layer.bias is not None


def takes_fp8(layer: nn.Module | None) -> TypeGuard[Fp8Linear]:
    """Return whether the kernel that makes this layer's input may quantise it too."""
    return type(layer) is Fp8Linear and not has_hooks(layer)


def linear(layer: nn.Module, x: LinearInput, backend: str, allocate: Allocate | None = None) -> Tensor:
    """Return `layer(x)` for rows [1, N, width]. A plain layer writes into memory from `allocate`, if that is given."""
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
    """Return the tanh GELU of `layer(x)`, for rows [1, N, width]. It is quantised if the layer it `feeds` takes FP8."""
    if takes_fp8(feeds):
        return Fp8Rows(*OPS.quantise_rows.default(linear(layer, x, backend, allocate), True, backend))
    if not is_plain(layer):
        return F.gelu(linear(layer, x, backend), approximate="tanh")
    assert isinstance(x, Tensor)
    out = allocate(x.shape[1], layer.out_features)
    OPS.linear_gelu.default(x[0], layer.weight, layer.bias, out, backend)
    return out[None]


def linear_float32(layer: nn.Linear, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Apply a layer to float32 x, and return float32. Any but a plain layer is called in `dtype`, the model's."""
    if not is_plain(layer):
        return layer(x.to(dtype)).float()
    return F.linear(x, layer.weight.float(), layer.bias.float())


@register(mutates=("out",))
def _linear_gelu(x: Tensor, weight: Tensor, bias: Tensor, out: Tensor, backend: str) -> None:
    """Apply a linear layer and GELU to x [N, width], into a contiguous `out`.

    On a GPU the GELU is cuBLASLt's epilogue, except on the torch backend.
    """
    if x.is_cuda and backend != "torch" and epilogue_is_tanh(x.device):
        torch._addmm_activation(bias, x, weight.t(), use_gelu=True, out=out)
        return
    torch.addmm(bias, x, weight.t(), out=out)
    if x.is_cpu and x.dtype == torch.float32:
        _gelu_by_sigmoid(out)
    else:
        torch.ops.aten.gelu_(out, approximate="tanh")


def _gelu_by_sigmoid(x: Tensor) -> None:
    """Apply GELU in place, using (1 + tanh u) / 2 = sigmoid(2u). On a CPU, torch's sigmoid is several times faster."""
    slope = 2 * math.sqrt(2 / math.pi)
    offset = x.new_full((), slope)
    for block in x.view(-1).split(CPU_BLOCK):
        block.mul_(torch.addcmul(offset, block, block, value=0.044715 * slope).mul_(block).sigmoid_())


@cache
def epilogue_is_tanh(device: torch.device) -> bool:
    """Test whether `torch._addmm_activation` has the tanh form of GELU here. On a CPU it has the erf form.

    The operator is private, and torch does not promise either.
    """
    x = torch.arange(-128, 128, dtype=torch.float32, device=device).view(16, 16) / 32  # exact in TF32 too
    identity = torch.eye(16, dtype=torch.float32, device=device)
    got = torch._addmm_activation(x.new_zeros(16), x, identity, use_gelu=True)
    tanh, erf = ((got - F.gelu(x, approximate=form)).abs().mean() for form in ("tanh", "none"))
    return bool(tanh < erf / 2)
