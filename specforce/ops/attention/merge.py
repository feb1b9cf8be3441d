"""Joins the results of attention over disjoint sets of keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..checks import FLOAT32, FLOATS, Arguments, check_type, check_width
from ..registry import like_first, register

MAX_PARTS = 32  # each is an argument of the kernel


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor], *, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """The result and the log-sum-exp that attention over all parts' keys would give.

    outs:  1 to 32 results of the same queries: each [B, N, H, D], or each [T, H, D] as from `varlen_attention`
    lses:  their natural log-sum-exps, float32 [B, H, N] or [H, T]. Where one is -inf, its result may hold anything
    """
    check_type("outs", outs, (list, tuple), "a list or tuple of tensors")
    check_type("lses", lses, (list, tuple), "a list or tuple of tensors")
    if not 1 <= len(outs) <= MAX_PARTS:
        raise ValueError(f"outs must have 1 to {MAX_PARTS} parts; got {len(outs)}")
    if len(lses) != len(outs):
        raise ValueError(f"lses must have as many parts as outs, {len(outs)}; got {len(lses)}")
    named_outs = {f"outs[{i}]": out for i, out in enumerate(outs)}
    named_lses = {f"lses[{i}]": lse for i, lse in enumerate(lses)}
    for name, part in {**named_outs, **named_lses}.items():
        check_type(name, part, Tensor, "a tensor")
    is_packed = outs[0].ndim == 3
    args = Arguments()
    for dtypes in (FLOATS, None):
        args.add("T H D" if is_packed else "B N H D", dtypes, **named_outs)
    args.add("H T" if is_packed else "B H N", FLOAT32, **named_lses)
    check_width("outs", args.sizes["D"])
    if not is_packed:
        return torch.ops.specforce.merge_attention(list(outs), list(lses), backend)
    out, lse = torch.ops.specforce.merge_attention([x[None] for x in outs], [x[None] for x in lses], backend)
    return out[0], lse[0]


@register(lambda outs, lses, backend: (like_first(outs[0]), like_first(lses[0])), kernel="merge_parts")
def merge_attention_torch(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The definition of `merge_attention`: a float32 sum, rounded once."""
    stacked = torch.stack(list(lses))
    weights = stacked.softmax(0).mT[..., None]
    is_empty = stacked.isneginf().mT[..., None]
    total = outs[0].new_zeros(outs[0].shape, dtype=torch.float32)
    for part, out in enumerate(outs):
        total += (out * weights[part]).masked_fill(is_empty[part], 0)
    return total.to(outs[0].dtype), stacked.logsumexp(0).contiguous()
