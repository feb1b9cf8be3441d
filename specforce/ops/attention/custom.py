"""Users' own attention functions, as backends."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..checks import FLOATS
from .builtin import RESERVED
from .call import AttentionCall
from .registry import AttentionKernel, add_kernel, deliver


def register_attention(name: str, function: Callable[..., Tensor], *, dtype: torch.dtype | None = None) -> None:
    """Make `function(q, k, v) -> out` available as `attention=name`, and as `backend=name` in `active_attention`.

    q and out are [B, N, H, D]. k and v are the live keys and values [B, S, H, D], strided views of the KV cache that
    the function must not change. The softmax scale is 1 / sqrt(D). Registering a name again replaces its function.

    dtype:  the only one that the function takes. The engine then keeps its KV cache in it, whatever the model's
    """
    if not isinstance(name, str) or not name or name in RESERVED:
        raise ValueError(f"name must be text other than {', '.join(RESERVED)}; got {name!r}")
    if not callable(function):
        raise TypeError(f"function must be callable as function(q, k, v); got {function!r}")
    if dtype is not None and dtype not in FLOATS:
        raise ValueError(f"dtype must be None or one of {', '.join(map(str, FLOATS))}; got {dtype!r}")

    def problem(q: Tensor, k: Tensor, v: Tensor) -> str | None:
        return None if dtype in (None, q.dtype) else f"it takes {dtype}; got {q.dtype}"

    def run(call: AttentionCall) -> Tensor:
        usual_scale = call.q.shape[3] ** -0.5
        q = call.q if call.scale == usual_scale else call.q * (call.scale / usual_scale)
        result = function(q, call.k_cache, call.v_cache)
        if (got := _describe(result)) != _describe(q):
            raise ValueError(f"the attention {name!r} must return a tensor like q, {_describe(q)}; got {got}")
        return deliver(result.contiguous(), call.out)

    add_kernel(AttentionKernel(name, run, problem, host_lengths=True, cache_dtype=dtype, custom=True))


def _describe(x: object) -> str:
    return f"{x.dtype} {list(x.shape)} on {x.device}" if isinstance(x, Tensor) else type(x).__name__
