"""The engine's operators for FP8 linear layers, which have e4m3 values and a float32 scale for each row.

A row is scaled by its own largest value, so its result does not depend on which other rows are in the pass.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .norm import residual_norm_torch
from .registry import like_first, register
from .tuning import tuning_for

OPS = torch.ops.specforce
E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
LEAST_PEAK = 1e-12  # of a row, so that one of zeros has a scale too


class Fp8Rows(NamedTuple):
    values: Tensor  # e4m3 [B, N, width]
    scales: Tensor  # float32 [B, N, 1]


class Fp8Linear(nn.Module):
    """Has a scale for each output channel, and quantises each row of its input. The result has the bias's dtype."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        values, scales = quantise_rows_torch(layer.weight.detach())
        self.weight = nn.Parameter(values, requires_grad=False)
        self.weight_scale = nn.Parameter(scales.view(1, -1), requires_grad=False)
        self.bias = layer.bias

    def forward(self, x: Tensor) -> Tensor:
        rows = Fp8Rows(*OPS.quantise_rows.default(x.reshape(1, -1, self.in_features), False, "auto"))
        return self.multiply(rows, "auto").view(*x.shape[:-1], self.out_features)

    def multiply(self, rows: Fp8Rows, backend: str) -> Tensor:
        return OPS.scaled_linear.default(*rows, self.weight, self.weight_scale, self.bias, backend)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Casting a model must leave the weight and its scales as they are, so they pass through it as integers."""
        self.weight.data = self.weight.data.view(torch.uint8)
        self.weight_scale.data = self.weight_scale.data.view(torch.int32)
        try:
            return super()._apply(fn, recurse)
        finally:
            self.weight.data = self.weight.data.view(E4M3)
            self.weight_scale.data = self.weight_scale.data.view(torch.float32)


def quantise_rows_torch(x: Tensor) -> tuple[Tensor, Tensor]:
    """The definition of the quantisation, for activations and for a weight's output channels alike."""
    x = x.float()
    peaks = x.abs().amax(-1, keepdim=True).clamp_min(LEAST_PEAK)
    values = (x * (E4M3_MAX / peaks)).clamp(-E4M3_MAX, E4M3_MAX)
    return values.to(E4M3).contiguous(), (peaks / E4M3_MAX).contiguous()


def tensor_core_problem(weight: Tensor, dtype: torch.dtype) -> str | None:
    """Why a product with this weight cannot use FP8 tensor cores; None if it can."""
    if not weight.is_cuda:
        return f"the model is on {weight.device}"
    if torch.cuda.get_device_capability(weight.device) < (8, 9):
        return f"{torch.cuda.get_device_name(weight.device)} has none"
    if dtype != torch.bfloat16:
        return f"they need a bfloat16 model; got {dtype}"
    if any(size % 16 for size in weight.shape):
        return f"they need widths that are multiples of 16; got {list(weight.shape)}"
    return tuning_for(weight.device).problem("linear fp8")


def _fake_rows(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=E4M3), x.new_empty((*x.shape[:2], 1), dtype=torch.float32)


@register(_fake_rows, kernel="quantise_rows")
def _quantise_rows(x: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    """From x [B, N, width], or from its GELU rounded to x's dtype, to the fields of `Fp8Rows`."""
    return quantise_rows_torch(F.gelu(x, approximate="tanh") if gelu else x)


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
    """`residual_norm`, with the norm as the fields of `Fp8Rows`."""
    total, normed = residual_norm_torch(x, update, gate, weight, bias, segments, eps)
    return total, *quantise_rows_torch(normed)


@register(lambda x, x_scales, weight, weight_scales, bias, backend: bias.new_empty((*x.shape[:2], weight.shape[0])))
def _scaled_linear(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor, backend: str
) -> Tensor:
    """From `Fp8Rows` and an e4m3 weight [outputs, width] with scales [1, outputs], to [B, N, outputs]."""
    if backend == "torch" or x.numel() == 0 or tensor_core_problem(weight, bias.dtype):
        product = F.linear(x.float(), weight.float())  # the definition: in float32, and rounded once
        return torch.addcmul(bias, product * x_scales, weight_scales).to(bias.dtype)
    # Fast accumulation keeps 13 bits of each sum. That costs 0.1 to 0.5 %, where rounding the operands costs 3.7 %.
    operands = x.flatten(0, 1), weight.t(), x_scales.flatten(0, 1), weight_scales, bias
    return torch._scaled_mm(*operands, out_dtype=bias.dtype, use_fast_accum=True).unflatten(0, x.shape[:2])
