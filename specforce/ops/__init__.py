"""The public ops. Each checks its arguments, has a PyTorch reference implementation, and is a `torch.ops.specforce.*`.

Only `merged_attention` is not a registered operator, but a sequence of others.

Shapes use one alphabet: B videos (batch entries), N rows (tokens), S cache slots, H heads, D head dimension. On a token
grid, F, H and W are frames, height and width. docs/kernels.md has every op's contract and limits. The names outside
`__all__` are the engine's own operators, which check nothing: they are here for their cases in `specforce.bench`.
"""

from . import flops  # noqa: F401 (registers them)
from .attention.api import active_attention, attention_choice, masked_attention, merge_attention, varlen_attention
from .attention.cross import cross_attention  # noqa: F401
from .attention.custom import register_attention
from .attention.merged import merged_attention
from .attention.operators import segment_attention  # noqa: F401
from .commit import Commit, commit, commit_top_k, compact, smooth_scores
from .draft import draft_scores, draft_update
from .int8_cache import Int8KV, int8_attention, int8_cached_attention, int8_write  # noqa: F401
from .kv_cache import kv_write, project_heads, prope_kv_write, qk_rope_kv_write, rope_angles, rotate_keys
from .kv_refresh import kv_refresh
from .library import conv2d, conv3d, frame_attention, gemm, linear_gelu  # noqa: F401
from .linear import quantise_rows, residual_norm_fp8, scaled_linear  # noqa: F401
from .norm import residual_norm, rms_norm
from .rows import gather_rows, scatter_rows
from .vae import causal_norm_silu, clamp_pixels, norm_silu  # noqa: F401
from .verify import spec_verify

__all__ = [
    "Commit",
    "Int8KV",
    "active_attention",
    "attention_choice",
    "clamp_pixels",
    "commit",
    "commit_top_k",
    "compact",
    "draft_scores",
    "draft_update",
    "gather_rows",
    "int8_attention",
    "int8_cached_attention",
    "kv_refresh",
    "kv_write",
    "masked_attention",
    "merge_attention",
    "merged_attention",
    "norm_silu",
    "project_heads",
    "prope_kv_write",
    "qk_rope_kv_write",
    "register_attention",
    "residual_norm",
    "rms_norm",
    "rope_angles",
    "rotate_keys",
    "scatter_rows",
    "smooth_scores",
    "spec_verify",
    "varlen_attention",
]
