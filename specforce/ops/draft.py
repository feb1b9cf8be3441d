"""Drafts: forming them from the flow, and measuring how far they are from a reference."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .backends import register
from .checks import BOOL, FLOAT32, FLOATS, INDICES, Arguments, check_int, check_width

LEAST_SCALE = 1e-6


def draft_update(
    x: Tensor,
    draft: Tensor,
    flow: Tensor,
    index: Tensor,
    sigma: float | Tensor,
    *,
    noise: Tensor | None = None,
    next_sigma: float | Tensor | None = None,
    euler: bool = False,
    backend: str = "auto",
) -> None:
    """Take one sampler step for the tokens in `index`, in place. Other tokens are left alone.

    The step sets `draft = x - sigma * flow`. Unless it is the last step, which has no `next_sigma`, it then sets
    `x = (1 - next_sigma) * draft + next_sigma * noise`.

    x, draft, noise:    [B, N, C], every token of the chunk
    flow:               [B, M, C], the model's output for the active rows
    index:              integers [B, M], their tokens, distinct within a video; one outside [0, N) writes nothing
    sigma, next_sigma:  each a number; or a tensor of one value, [B] for each video, or [B or 1, N] for each token
    euler:              follow the flow instead, with no noise: `x = draft + next_sigma * flow`
    """
    args = Arguments("B N C", FLOATS, x=x, draft=draft, noise=noise)
    args.add("B M C", FLOATS, flow=flow)
    args.add("B M", INDICES, index=index)
    check_width("x", x.shape[2])
    if euler and noise is not None:
        raise ValueError("an Euler step draws no noise; got both euler and noise")
    if not euler and (noise is None) != (next_sigma is None):
        raise ValueError(f"noise and next_sigma go together; got only {'next_sigma' if noise is None else 'noise'}")
    now = args.number_for_each("sigma", sigma, "N")
    then = args.number_for_each("next_sigma", 0 if next_sigma is None else next_sigma, "N")
    args.writes("x", "draft")
    follows = euler and next_sigma is not None
    torch.ops.specforce.draft_update(x, draft, flow, index, noise, *now, *then, follows, backend)


def draft_scores(
    draft: Tensor,
    reference: Tensor,
    *,
    radius: int = 0,
    active: Tensor | None = None,
    out: Tensor | None = None,
    patch: int = 2,
    backend: str = "auto",
) -> Tensor:
    """Score each token by its draft's RMS distance from a reference, and return float32 [B, F, H/2, W/2].

    Distances are divided by the standard deviation of their video's draft.

    draft:      latents [B, C, F, H, W]
    reference:  latents [B, C, F, H, W], or one frame [B, C, 1, H, W] for all frames
    radius:     take the least distance to the reference's tokens within this many tokens up, down, left and right
    active:     bool [B, F, H/2, W/2]; other tokens keep their value in `out`, or are zero without it
    patch:      the latents along a token's side, which replaces the 2 in these shapes
    """
    args = Arguments("B C F H W", FLOATS, draft=draft)
    B, C, frames, H, W = draft.shape
    patch = check_int("patch", patch, 1)
    if H % patch or W % patch:
        sides = "an even height and width" if patch == 2 else f"a height and width that {patch} divides"
        raise ValueError(f"draft must have {sides}, as tokens are {patch}x{patch}; got {list(draft.shape)}")
    check_width("draft", patch * patch * C)
    one_frame = isinstance(reference, Tensor) and reference.ndim == 5 and reference.shape[2] == 1
    args.add("B C one H W" if one_frame else "B C F H W", FLOATS, reference=reference)
    args.sizes.update({"H/2": H // patch, "W/2": W // patch})
    args.add("B F H/2 W/2", BOOL, active=active)
    args.add("B F H/2 W/2", FLOAT32, out=out)
    args.writes("out")
    radius = min(check_int("radius", radius, 0), max(H, W) // patch)
    if out is None:
        out = draft.new_zeros((B, frames, H // patch, W // patch), dtype=torch.float32)
    if out.numel():
        scale = draft.detach().float().std((1, 2, 3, 4)).clamp_min(LEAST_SCALE)
        torch.ops.specforce.draft_scores(draft, reference, scale, radius, active, out, backend)
    return out


@register(mutates=("x", "draft"), kernel="draft_update")
def draft_update_torch(
    x: Tensor,
    draft: Tensor,
    flow: Tensor,
    index: Tensor,
    noise: Tensor | None,
    sigma: float,
    sigmas: Tensor | None,
    next_sigma: float,
    next_sigmas: Tensor | None,
    euler: bool,
) -> None:
    video, row = torch.where((index >= 0) & (index < x.shape[1]))
    tokens = video, index[video, row]
    now = sigma if sigmas is None else sigmas[tokens][:, None]
    then: Any = next_sigma if next_sigmas is None else next_sigmas[tokens][:, None]
    clean = x[tokens].float() - now * flow[video, row].float()
    draft[tokens] = clean.to(draft.dtype)
    if noise is not None:
        x[tokens] = torch.lerp(clean, noise[tokens].float(), then).to(x.dtype)
    elif euler:
        x[tokens] = (clean + then * flow[video, row].float()).to(x.dtype)


@register(mutates=("out",), kernel="draft_scores")
def draft_scores_torch(
    draft: Tensor, reference: Tensor, scale: Tensor, radius: int, active: Tensor | None, out: Tensor
) -> None:
    B, _, H, W = out.shape
    patch = draft.shape[3] // H
    # [B, F, values, H, W] on the token grid. Repeating the edge tokens leaves a minimum as it is.
    tokens, around = (F.pixel_unshuffle(x.float().transpose(1, 2).contiguous(), patch) for x in (draft, reference))
    around = F.pad(around, (radius, radius, radius, radius, 0, 0), mode="replicate")
    shifts = range(2 * radius + 1)
    least = torch.full(out.shape, torch.inf, device=out.device)
    for y, x in itertools.product(shifts, shifts):  # one at a time, so that memory does not grow with the radius
        least = torch.minimum(least, (tokens - around[..., y : y + H, x : x + W]).square().mean(2))
    distances = least.sqrt() / scale.view(B, 1, 1, 1)
    out.copy_(distances if active is None else torch.where(active, distances, out))
