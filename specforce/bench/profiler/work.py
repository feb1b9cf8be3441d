"""The work of one operator call: its name in a profile, its shape, its FLOPs and the bytes that it must move."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from torch import Tensor

from ...ops.flops import FORMULAS
from .dispatch import INDEX_DTYPES, tensors_in

Arguments = Mapping[str, Any]  # by their names in the operator's schema


class Gemm(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


class Convolution(NamedTuple):
    pixels: tuple[int, ...]  # of the output: the batch, and then each spatial axis
    in_channels: int
    out_channels: int
    taps: tuple[int, ...]

    def __str__(self) -> str:
        *pictures, height, width = self.pixels
        count = "" if math.prod(pictures) == 1 else f"{math.prod(pictures)}x"
        return f"{count}{height}x{width} {self.in_channels}>{self.out_channels} k{''.join(map(str, self.taps))}"


class Attention(NamedTuple):
    rows: int  # of the whole batch
    keys: int  # that a row reads, on average
    heads: int
    head_dim: int

    def __str__(self) -> str:
        return f"{self.rows} rows, {self.keys} keys"


class Work(NamedTuple):
    name: str  # that of its kernel case, or "torch." and an operator
    shape: Gemm | Convolution | Attention | str
    flops: int  # on tensor cores
    bytes: int  # each tensor read or written once
    bits: Literal[8, 16] = 16  # whose peak rate its FLOPs are held against
    backend: str | None = None


GEMMS = ("linear", "addmm", "mm", "bmm", "matmul", "linear_gelu", "scaled_linear")
CONVOLUTIONS = ("convolution", "conv2d", "conv3d")
CACHED_ATTENTION = {"segment_attention": "k_cache", "int8_cached_attention": "keys", "cross_attention": "k"}
TO_HOST = "copy to the host"

# By operator, the arguments that a kernel does not move exactly once. ("k", 2) means twice as many elements as `k` has.
# A cache write touches only its new rows, and a tensor that is updated in place is both read and written.
ELEMENTS_MOVED: dict[str, dict[str, tuple[str, float]]] = {
    "kv_write": {"k_cache": ("k", 1), "v_cache": ("v", 1)},
    "qk_rope_kv_write": {"k_cache": ("k", 1), "v_cache": ("v", 1)},
    "prope_kv_write": {"k_cache": ("k", 2), "v_cache": ("v", 2)},
    "int8_write": {"keys": ("k", 1), "values": ("v", 1)},
    "kv_refresh": {"k_cache": ("saved", 0.5), "v_cache": ("saved", 0.5)},
    "list_key_blocks": {"q": ("q", 0), "k_cache": ("q", 0)},
    "project_heads": {"x": ("x", 2)},
    "causal_norm_silu": {"history": ("history", 2)},
    "draft_update": {"x": ("flow", 2), "draft": ("flow", 1), "noise": ("flow", 1)},
    "gather_rows": {"x": ("result", 1)},
    "scatter_rows": {"out": ("rows", 1)},
    "index": {"self": ("result", 1)},
    "index_select": {"self": ("result", 1)},
    "gather": {"self": ("result", 1)},
    "index_put_": {"self": ("values", 1)},
}


def work_of(operator: Any, arguments: Arguments, result: Any, readable: Callable[[Tensor], Tensor]) -> Work:
    """Count one call that has returned `result`.

    readable:  returns a tensor of lengths or ranges in a form whose values can be read
    """
    namespace, name = operator._schema.name.split("::")
    # An operator that returns nothing writes to its `out`, or else to its first argument.
    output = tensors_in([result, arguments.get("out"), *arguments.values()])[0]
    moved = _bytes(name, arguments, result)
    if name in GEMMS:
        return _gemm(name, arguments, output, moved)
    if name in CONVOLUTIONS:
        return _convolution(arguments["weight"], output, moved)
    if "scaled_dot_product" in name:
        *batch, heads, rows, head_dim = arguments["query"].shape
        shape = Attention(math.prod(batch) * rows, arguments["key"].shape[-2], heads, head_dim)
        return Work("torch.sdpa", shape, 4 * math.prod(shape), moved)

    first = next(iter(tensors_in(list(arguments.values()))), output)
    if namespace != "specforce":
        is_to_host = output.is_cpu and not first.is_cpu
        return Work(TO_HOST if is_to_host else f"torch.{name}", _sizes(output), 0, moved)

    flops = 0
    if name in FORMULAS:
        flops = FORMULAS[name](*(readable(x) if _is_index(x) else x for x in arguments.values()))
    if name in CACHED_ATTENTION:
        return _cached_attention(name, arguments, flops)
    if name == "frame_attention":
        frames, heads, rows, head_dim = first.shape
        return Work(name, Attention(frames * rows, rows, heads, head_dim), flops, moved)
    return Work(name, _sizes(_main_tensor(name, arguments, first, output)), flops, moved)


def _main_tensor(name: str, arguments: Arguments, first: Tensor, output: Tensor) -> Tensor:
    """Return the tensor whose sizes stand for a call in the table: that of the rows which the kernel works on."""
    if name == "gather_rows":
        return output
    if name == "scatter_rows":
        return first
    if name == "draft_update":
        return arguments["flow"]
    return arguments.get("out", first)


def _gemm(name: str, arguments: Arguments, output: Tensor, moved: int) -> Work:
    left = next(arguments[key] for key in ("mat1", "input", "x", "self") if key in arguments)
    shape = Gemm(math.prod(output.shape[:-1]), output.shape[-1], left.shape[-1])
    if name == "scaled_linear":
        return Work(name, shape, 2 * math.prod(shape), moved, bits=8)
    return Work(name if name == "linear_gelu" else "gemm", shape, 2 * math.prod(shape), moved)


def _convolution(weight: Tensor, output: Tensor, moved: int) -> Work:
    out_channels, in_channels, *taps = weight.shape
    shape = Convolution((len(output), *output.shape[2:]), in_channels, out_channels, tuple(taps))
    return Work(f"conv{len(taps)}d", shape, 2 * math.prod(shape.pixels) * weight.numel(), moved)


def _cached_attention(name: str, arguments: Arguments, flops: int) -> Work:
    """Count attention on a cache, of which it moves only the keys and values that its FLOPs show it to read."""
    q = arguments["q"]
    cache = arguments[CACHED_ATTENTION[name]]
    B, N, H, D = q.shape
    keys = round(flops / (4 * q.numel()))
    moved = 2 * q.nbytes + 2 * len(cache) * keys * H * D * cache.element_size()
    bits: Literal[8, 16] = 8 if cache.element_size() == 1 else 16
    return Work(name, Attention(B * N, keys, H, D), flops, moved, bits, arguments["backend"])


def _bytes(name: str, arguments: Arguments, result: Any) -> int:
    inputs = {id(tensor) for tensor in tensors_in(list(arguments.values()))}
    named = {**arguments, "result": [tensor for tensor in tensors_in(result) if id(tensor) not in inputs]}
    exceptions = ELEMENTS_MOVED.get(name, {})
    total = 0.0
    for key, value in named.items():
        for tensor in tensors_in(value):
            elements: float = _stored_elements(tensor)
            if key in exceptions:
                other, factor = exceptions[key]
                elements = factor * sum(each.numel() for each in tensors_in(named[other]))
            total += elements * tensor.element_size()
    return round(total)


def _stored_elements(tensor: Tensor) -> int:
    """Count an expanded axis once."""
    return math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size)


def _is_index(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.dtype in INDEX_DTYPES


def _sizes(tensor: Tensor) -> str:
    return "x".join(str(size) for size in tensor.shape if size != 1) or "1"
