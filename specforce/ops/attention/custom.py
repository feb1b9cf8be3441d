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
    the function must not change; its first call is checked for that. The softmax scale is 1 / sqrt(D).
    Registering a name again replaces its function.

    dtype:  the only dtype that the function takes. The engine then keeps its KV cache in it, whatever the model's
    """
    if not isinstance(name, str) or not name or name in RESERVED:
        raise ValueError(f"name must be text other than {', '.join(RESERVED)}; got {name!r}")
    if not callable(function):
        raise TypeError(f"function must be callable as function(q, k, v); got {function!r}")
    if dtype is not None and dtype not in FLOATS:
        raise ValueError(f"dtype must be None or one of {', '.join(map(str, FLOATS))}; got {dtype!r}")

    def problem(q: Tensor, k: Tensor, v: Tensor) -> str | None:
        return None if dtype in (None, q.dtype) else f"it takes {dtype}; got {q.dtype}"

    spares_cache = False

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Call the function, and check that it leaves k and v unchanged until one call has shown that it does."""
        nonlocal spares_cache
        if spares_cache or k.is_meta or (k.is_cuda and torch.cuda.is_current_stream_capturing()):
            return function(q, k, v)
        old_k, old_v = k.clone(), v.clone()
        result = function(q, k, v)
        if not (_is_same(k, old_k) and _is_same(v, old_v)):
            k.copy_(old_k)
            v.copy_(old_v)
            raise ValueError(f"the attention {name!r} changes k or v, which are the KV cache: make it work on a copy")
        spares_cache = bool(k.any())  # a change such as subtracting the mean would not show on zeros
        return result

    def run(call: AttentionCall) -> Tensor:
        usual_scale = call.q.shape[3] ** -0.5
        q = call.q if call.scale == usual_scale else call.q * (call.scale / usual_scale)
        result = attend(q, call.k_cache, call.v_cache)
        if (got := _describe(result)) != _describe(q):
            raise ValueError(f"the attention {name!r} must return a tensor like q, {_describe(q)}; got {got}")
        return deliver(result.contiguous(), call.out)

    add_kernel(AttentionKernel(name, run, problem, host_lengths=True, cache_dtype=dtype, custom=True))


def _is_same(x: Tensor, y: Tensor) -> bool:
    return torch.allclose(x, y, rtol=0, atol=0, equal_nan=True)


def _describe(x: object) -> str:
    return f"{x.dtype} {list(x.shape)} on {x.device}" if isinstance(x, Tensor) else type(x).__name__
