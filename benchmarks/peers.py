"""Baselines for each kernel case: SDPA's backends, flex_attention, other libraries, and compiled reference code."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

from specforce.ops import draft, kv_cache, norm, verify
from specforce.ops.attention import reference
from specforce.ops.commit import compact_torch, smooth_scores_torch
from specforce.tuner.candidates import library_attention
from specforce.tuner.trial import UnavailableError

SDPA = {
    "sdpa-flash": SDPBackend.FLASH_ATTENTION,
    "sdpa-cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa-efficient": SDPBackend.EFFICIENT_ATTENTION,
    "sdpa-math": SDPBackend.MATH,
}
LIBRARIES = {
    "flash-attn": "FlashAttention-2",
    "flash-attn-3": "FlashAttention-3",
    "flash-attn-4": "FlashAttention-4",
    "sage": "SageAttention",
}


def names(op: str) -> list[str]:
    attention = {"active_attention": [*SDPA, "flex", *LIBRARIES], "masked_attention": ["sdpa-dense"]}
    compiled = ["compiled"] if op in REFERENCES else []
    return [*attention.get(op, []), *compiled]


def peer(op: str, name: str, inputs: dict[str, Any], compiler: str) -> Callable[[], Any]:
    """Return a call that computes the op on `inputs` with the baseline `name`, and returns what the op would."""
    if name == "compiled":
        return lambda: compiled(REFERENCES[op], compiler)(**inputs)
    q, k, v = (inputs[key].transpose(1, 2) for key in ("q", "k_cache", "v_cache"))
    if name == "flex":
        return lambda: compiled(flex_attention, compiler)(q, k, v).transpose(1, 2)
    if name == "sdpa-dense":  # what a sampler does without this package: compute every row, keep the active ones
        active = inputs["active"][..., None, None]
        return lambda: F.scaled_dot_product_attention(q, k, v).transpose(1, 2).where(active, inputs["out"])
    if name in LIBRARIES:
        return partial(library_attention(LIBRARIES[name], q.device), inputs["q"], inputs["k_cache"], inputs["v_cache"])
    if not q.is_cuda and name in ("sdpa-cudnn", "sdpa-efficient"):
        raise UnavailableError(f"{name} needs a CUDA device")

    def sdpa() -> Tensor:
        with sdpa_kernel(SDPA[name]):
            return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)

    return sdpa


@cache
def compiled(function: Callable[..., Any], compiler: str) -> Callable[..., Any]:
    """Compile a function once. Row counts change at every step of a real sampler, so shapes may become dynamic."""
    return torch.compile(function, backend=compiler)


def active_attention(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
    return reference.attend_torch(q, k_cache, v_cache, None, q.shape[3] ** -0.5)


def masked_attention(q: Tensor, k_cache: Tensor, v_cache: Tensor, active: Tensor, out: Tensor) -> Tensor:
    out[active] = active_attention(q[active][None], k_cache, v_cache)[0]
    return out


def qk_rope_kv_write(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_weight: Tensor, k_weight: Tensor, **write: Tensor
) -> Tensor:
    kv_cache.kv_write_torch(kv_cache.qk_rope_torch(k, cos, sin, k_weight, 1e-6), **write)
    return kv_cache.qk_rope_torch(q, cos, sin, q_weight, 1e-6)


def draft_scores(**inputs: Any) -> Tensor:
    latents = inputs["draft"]
    out = torch.empty_like(latents[:, 0, :, ::2, ::2])
    draft.draft_scores_torch(**inputs, scale=latents.std((1, 2, 3, 4)), active=None, out=out)
    return out


REFERENCES: dict[str, Callable[..., Any]] = {
    "active_attention": active_attention,
    "masked_attention": masked_attention,
    "kv_write": kv_cache.kv_write_torch,
    "qk_rope_kv_write": qk_rope_kv_write,
    "residual_norm": lambda **inputs: norm.residual_norm_torch(**inputs, segments=None, eps=1e-6),
    "rms_norm": lambda x, weight: norm.rms_norm_torch(x, weight, 1e-6),
    "draft_update": partial(draft.draft_update_torch, sigmas=None, next_sigmas=None, euler=False),
    "draft_scores": draft_scores,
    "smooth_scores": smooth_scores_torch,
    "spec_verify": lambda logits, draft: verify.spec_verify_torch(logits, draft, 3, 1.0),
    "commit": lambda scores, active, threshold: compact_torch(active & ~(smooth_scores_torch(scores) <= threshold)),
}
