"""The calls into cuBLAS, cuDNN and SDPA that take much of a chunk's time, under the names of their kernel cases."""

import torch.nn.functional as F
from torch import Tensor

from .backends import like_first, register
from .linear import OPS


def gemm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Apply a linear layer with a weight [outputs, K] to rows [B, N, K]."""
    return F.linear(x, weight, bias)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor, out: Tensor, backend: str = "auto") -> Tensor:
    """Apply a linear layer and GELU to rows [N, K], into `out`. On a GPU, "auto" runs one cuBLASLt kernel."""
    OPS.linear_gelu.default(x, weight, bias, out, backend)
    return out


def conv2d(x: Tensor, weight: Tensor) -> Tensor:
    """Convolve images [B, H, W, C], with one pixel of zero padding."""
    return F.conv2d(x.movedim(3, 1), weight, padding=1).movedim(1, 3)


def conv3d(x: Tensor, weight: Tensor, stride: tuple[int, int, int] = (1, 1, 1)) -> Tensor:
    """Convolve frames [B, T, H, W, C]. Filters wider than a pixel see a border of zeros; time has no padding."""
    border = int(weight.shape[3] > 1)
    return F.conv3d(x.movedim(4, 1), weight, stride=stride, padding=(0, border, border)).movedim(1, 4)


@register(like_first)
def _frame_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Run the VAE's attention within each frame of [frames, 1, pixels, C].

    This is an operator so that a dry run sees one call. On meta tensors SDPA would decompose into plain matmuls.
    """
    return F.scaled_dot_product_attention(q, k, v).contiguous()


frame_attention = OPS.frame_attention
