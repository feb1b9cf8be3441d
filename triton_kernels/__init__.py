"""The Triton kernels, one a file with its launcher. Launchers check nothing: call them through `specforce.ops`."""

from .attention.merge import merge_parts
from .attention.plain import plain_attention, suits_tma
from .compact import compact
from .draft_scores import draft_scores
from .draft_update import draft_update
from .int8_write import int8_write
from .kv_refresh import kv_refresh
from .kv_write import kv_write
from .project_heads import project_heads
from .prope_kv_write import prope_kv_write
from .qk_rope_kv_write import qk_rope_kv_write
from .quantise_rows import quantise_rows
from .residual_norm import residual_norm, residual_norm_fp8
from .rms_norm import rms_norm
from .smooth import smooth
from .spec_verify import spec_verify
from .target import INTERPRETED
