"""The Triton kernels, each beside its launcher. Launchers check nothing: call them through `specforce.ops`.

Shapes use one alphabet: B videos (batch entries), N rows (tokens), S cache slots, H heads, D head dimension. On a token
grid, F, H and W are frames, height and width. `x_ptr` points to the tensor `x`, and `x_stride` is the tuple of its
strides; an optional tensor is None when absent. In a row-wise kernel, one program holds ROWS rows of WIDTH values, and
BLOCK is WIDTH padded to a power of two.
"""

from . import target
from .attention.cross import cross_attention
from .attention.jobs import list_blocks, new_block_lists
from .attention.merge import merge_parts
from .attention.plain import plain_attention, suits_tma
from .attention.plan import FOR_INT8, HopperTiles, Tiles, pick_tiles
from .commit import compact
from .draft import draft_scores, draft_update
from .fp8 import quantise_rows
from .int8_scales import fit_int8_scales
from .int8_write import int8_write
from .kv_cache import kv_write, qk_rope_kv_write
from .kv_refresh import kv_refresh
from .norm import residual_norm, residual_norm_fp8, rms_norm
from .prope import project_heads, prope_kv_write
from .rotate_keys import rotate_keys
from .smooth import smooth
from .spec_verify import spec_verify
from .target import INTERPRETED
from .vae import causal_norm_silu, clamp_pixels, norm_silu
