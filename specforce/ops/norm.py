"""The row-wise work of a transformer block."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .backends import like_first, register
from .checks import FLOATS, INDICES, Arguments, check_width

MAX_RUNS = 8


def residual_norm(
    x: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    *,
    segments: Tensor | None = None,
    eps: float = 1e-6,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Add a branch's output to the residual stream, and norm the sum for the next branch.

    Returns `total = x + gate * update` and `LayerNorm(total) * weight + bias`, both [B, N, width].

    x, update:           [B, N, width]; without an update, total is a copy of x
    gate, weight, bias:  [width] for all rows, or [T, width] with an entry for each segment; no gate is a gate of 1.
                         For adaptive LayerNorm, weight is `1 + scale` and bias is `shift`
    segments:            integers [B, N], each row's entry in the tables, clamped to [0, T)
    """
    args = Arguments("B N width", FLOATS, x=x)
    if segments is None:
        args.sizes["T"] = 1
    args.add("B N width", update=update)
    args.add("B N", INDICES, segments=segments)
    check_width("x", x.shape[2])
    if gate is not None and update is None:
        raise ValueError("gate scales update, so it needs one; got update=None")
    gate = None if gate is None else _table(args, "gate", gate)
    weight = _table(args, "weight", weight)
    bias = _table(args, "bias", bias)
    return torch.ops.specforce.residual_norm(x, update, gate, weight, bias, segments, eps, backend)


def rms_norm(x: Tensor, weight: Tensor, *, eps: float = 1e-6, backend: str = "auto") -> Tensor:
    """RMS-norm x [B, N, width] over its whole width, scale it by weight [width], and return [B, N, width]."""
    args = Arguments("B N width", FLOATS, x=x)
    args.add("width", FLOATS, weight=weight)
    check_width("x", x.shape[2])
    return torch.ops.specforce.rms_norm(x, weight, eps, backend)


@register(lambda x, update, *_: (like_first(x), like_first(x if update is None else update)), kernel="residual_norm")
def residual_norm_torch(
    x: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    segments: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Compute `residual_norm` in PyTorch, on tables [1 or T, width].

    The norm is that of the rounded total, and has the update's dtype.
    """
    dtype = (x if update is None else update).dtype
    if segments is not None and x.is_cpu and dtype == torch.float32 and len(x) == 1:
        runs = segments[0].unique_consecutive(return_counts=True)
        if 0 < len(runs[0]) <= MAX_RUNS:
            return _residual_norm_by_runs(x, update, (gate, weight, bias), runs, eps)

    def of_rows(table: Tensor) -> Tensor:
        if segments is None or len(table) == 1:
            return table[0].float()
        return F.embedding(segments.clamp(0, len(table) - 1), table.float())

    if update is None:
        total = x.clone()
    else:
        total = x + update if gate is None else torch.addcmul(x, update, of_rows(gate)).to(x.dtype)
    weight = of_rows(weight)
    bias = of_rows(bias)
    if weight.ndim == bias.ndim == 1:
        normed = F.layer_norm(total.float(), x.shape[-1:], weight, bias, eps)
    else:
        normed = torch.addcmul(bias, F.layer_norm(total.float(), x.shape[-1:], eps=eps), weight)
    return total.contiguous(), normed.to(dtype).contiguous()


@register(like_first, kernel="rms_norm")
def rms_norm_torch(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return (x * torch.rsqrt(length.square() / x.shape[-1] + eps) * weight).to(x.dtype).contiguous()


def _residual_norm_by_runs(x: Tensor, update: Tensor | None, tables: Any, runs: Any, eps: float) -> Any:
    """Compute `residual_norm` on a CPU without gathering the tables by row.

    This suits a few runs of rows that each share a table entry, as in a merged pass.
    """
    entries, counts = (values.tolist() for values in runs)
    gates, weights, biases = ([] if t is None else [t[min(max(i, 0), len(t) - 1)] for i in entries] for t in tables)
    if update is None or not gates:
        total = (x.clone() if update is None else x + update).contiguous()
    else:
        total = x.new_empty(x.shape)
        parts = (tensor.split(counts, 1) for tensor in (x, update, total))
        for its_x, its_update, out, its_gate in zip(*parts, gates, strict=True):
            torch.addcmul(its_x, its_update, its_gate, out=out)
    normed = F.layer_norm(total, x.shape[-1:], eps=eps)
    for rows, its_weight, its_bias in zip(normed.split(counts, 1), weights, biases, strict=True):
        torch.addcmul(its_bias, rows, its_weight, out=rows)
    return total, normed


def _table(args: Arguments, name: str, table: Tensor) -> Tensor:
    is_row = isinstance(table, Tensor) and table.ndim == 1
    args.add("width" if is_row else "T width", FLOATS, **{name: table})
    if table is None or len(table) == 0:
        raise ValueError(f"{name} must be [width] or [T, width] with T of at least 1; got none")
    return table[None] if is_row else table
