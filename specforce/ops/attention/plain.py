"""The backend `triton`: the portable attention kernel's tiles, and its launch."""

from typing import Any

from torch import Tensor

from .. import backends
from ..backends import kernels
from ..tuning import FEW_ROWS, tuning_for
from .call import AttentionCall

KERNEL_HEADS = range(8, 257, 8)
WIDEST_TUNED_HEAD = 128  # a tuning record's tiles would not fit wider ones into shared memory


def triton_tiles(q: Tensor) -> Any:
    _, N, _, D = q.shape
    tuning = tuning_for(q.device)
    tuned = tuning.few_row_tiles if N <= FEW_ROWS else tuning.many_row_tiles
    if tuned is not None and q.element_size() == 2 and D <= WIDEST_TUNED_HEAD:
        return tuned
    return kernels().pick_tiles(kernels().target.current(), N, q.element_size(), D)


def run_triton(call: AttentionCall) -> Tensor:
    return kernels().plain_attention(call, triton_tiles(call.q))


def triton_problem(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    return backends.triton_problem(q.device) or tuning_for(q.device).problem("triton")
