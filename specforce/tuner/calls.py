"""The calls that make up each kind of candidate's trial. They name their tiles, so no tuning record reaches them."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..bench import references
from ..bench.cases import Maker
from ..ops.attention import cudnn, hopper
from ..ops.attention_table import BUCKET, FEW_ROWS
from ..ops.backends import kernels
from ..ops.fp8 import E4M3, E4M3_MAX, tensor_core_problem
from ..ops.fp8_linear import Fp8Linear
from ..ops.int8_cache import INT8_MAX, VALUE_GROUP, value_places
from .trial import Call, UnavailableError

EDGE_LENGTHS = (0, 1, 128, 129)  # of the keys: none, and both sides of a tile
RACE_REPEATS = 1000  # a race between a kernel's warps may show only now and then
EIGHT_BIT_TOLERANCE = 6e-2  # rounding one operand to e4m3 costs 2.7 %, and two 3.7 %


class Shape(NamedTuple):
    """By default, a chunk of the 1.3B model at 480x832 under LongLive's full window."""

    heads: int = 12
    head_dim: int = 128
    keys: int = 18720
    rows: int = 4680

    @property
    def row_counts(self) -> list[int]:
        """One for each bucket of an attention table."""
        return [rows for rows in (FEW_ROWS, *range(BUCKET, self.rows, BUCKET)) if rows < self.rows] + [self.rows]


class _Attention:
    """Seeded q, k and v, and calls of an attention kernel on them."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        make = Maker(0, device, torch.bfloat16)
        self.shape = shape
        self.q = make.normal(1, shape.rows, shape.heads, shape.head_dim)
        self.k, self.v = (make.cache(shape.keys, shape.heads, shape.head_dim) for _ in range(2))
        self.scale = shape.head_dim**-0.5

    def ints(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.q.device)

    def expected(self, q: Tensor, **options: Any) -> Tensor:
        return references.active_attention(q, self.k, self.v, **options)[0]

    def timed(self, attend: Callable[[Tensor], Tensor], row_counts: Sequence[int]) -> Iterator[Call]:
        expected = self.expected(self.q[:, : max(row_counts)])
        for rows in row_counts:
            yield Call(f"{rows} rows", partial(attend, self.q[:, :rows]), expected[:, :rows], timed_as=rows)

    def ours(self, launch: Callable[..., None], row_counts: Sequence[int]) -> Iterator[Call]:
        """With the key count on the device, as in the engine. `launch` takes q, `out` and `kv_len`."""

        def attend(q: Tensor, kv_len: Tensor) -> Tensor:
            out = q.new_empty(q.shape)
            launch(q, out=out, kv_len=kv_len)
            return out

        q = self.q[:, : min(max(row_counts), BUCKET + 2)]
        for keys in (keys for keys in EDGE_LENGTHS if keys < self.shape.keys):
            yield Call(f"{keys} keys", partial(attend, q, self.ints(keys)), self.expected(q, kv_len=keys))
        yield from self.timed(partial(attend, kv_len=self.ints(self.shape.keys)), row_counts)


def triton_calls(shape: Shape, tiles: Any, row_counts: Sequence[int], device: torch.device) -> Iterator[Call]:
    from triton.runtime.errors import OutOfResources

    data = _Attention(shape, device)

    def launch(q: Tensor, **options: Any) -> None:
        try:
            kernels().plain_attention(q, data.k, data.v, scale=data.scale, tiles=tiles, **options)
        except OutOfResources as error:
            raise UnavailableError(f"these tiles need more {error.name} than the card has") from None

    return data.ours(launch, row_counts)


def hopper_calls(shape: Shape, tiles: Any, device: torch.device) -> Iterator[Call]:
    """Every form in which `auto` would launch the kernel."""
    _require(hopper.device_problem(device))
    data = _Attention(shape, device)
    launch = partial(hopper.launcher(), scale=data.scale, tiles=tiles)
    yield from _with_races_and_a_graph(data.ours(partial(launch, k_cache=data.k, v_cache=data.v), shape.row_counts))

    q = data.q[:, : 2 * BUCKET + 2]
    rows = q.shape[1]

    def attend(k: Tensor, v: Tensor, **options: Any) -> Tensor:
        out = torch.zeros_like(q)
        launch(q, k, v, out, **options)
        return out

    index = torch.arange(rows, dtype=torch.int32, device=device).flip(0)[None]
    listed = data.expected(q)
    listed[:, :1] = 0
    run = partial(attend, data.k, data.v, q_len=data.ints(rows - 1), index=index)
    yield Call("rows by index", run, listed)

    keys = shape.keys // 2
    bias = torch.full((2,), 5.0, device=device)
    k, v = (torch.cat([x, x.flip(1)]) for x in (data.k, data.v))
    videos = zip(q.split([rows // 3, rows - rows // 3], 1), k.split(1), v.split(1), strict=True)
    packed = torch.cat([references.active_attention(*video, keys, None, bias)[0] for video in videos], 1)
    lengths = {"kv_len": data.ints(keys, keys), "q_len": data.ints(rows // 3, rows - rows // 3)}
    yield Call(
        "two packed videos with a bias", partial(attend, k, v, **lengths, last_key_bias=bias, packed=True), packed
    )


def int8_calls(shape: Shape, tiles: Any, device: torch.device) -> Iterator[Call]:
    """Against float64 on what the 8-bit cache holds."""
    _require(hopper.device_problem(device))
    data = _Attention(shape, device)
    k_scale = data.k.float().abs().amax((1, 3)).contiguous() / INT8_MAX
    v_scale = data.v.float().abs().amax(1).contiguous() / E4M3_MAX
    keys = (data.k / k_scale[..., None]).round().to(torch.int8)
    rounded = (data.v / v_scale).clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)
    slots = math.ceil(shape.keys / VALUE_GROUP) * VALUE_GROUP
    values = torch.zeros((1, shape.heads, shape.head_dim, slots), dtype=torch.uint8, device=device).permute(0, 3, 1, 2)
    values[:, value_places(torch.arange(shape.keys, device=device))] = rounded.view(torch.uint8)
    data.k = keys * k_scale[..., None]
    data.v = rounded.float() * v_scale

    cache = {"k_cache": keys, "v_cache": values.view(E4M3), "k_scale": k_scale, "v_scale": v_scale}
    launch = partial(hopper.launcher(), **cache, scale=data.scale, tiles=tiles)
    for call in _with_races_and_a_graph(data.ours(launch, shape.row_counts)):
        yield call._replace(tolerance=EIGHT_BIT_TOLERANCE)


def cudnn_calls(shape: Shape, splits: int, row_counts: Sequence[int], device: torch.device) -> Iterator[Call]:
    data = _Attention(shape, device)
    _require(cudnn.cudnn_problem(data.q, data.k, data.v))
    return data.timed(lambda q: cudnn.cudnn_attention(q, data.k, data.v, data.scale, splits), row_counts)


def flash_calls(shape: Shape, device: torch.device) -> Iterator[Call]:
    from flash_attn_interface import flash_attn_func  # type: ignore[import-not-found]

    data = _Attention(shape, device)

    def attend(q: Tensor) -> Tensor:
        result = flash_attn_func(q, data.k, data.v)
        return result[0] if isinstance(result, tuple) else result  # early versions add the log-sum-exp

    return data.timed(attend, shape.row_counts)


def linear_calls(shape: Shape, is_fp8: bool, device: torch.device) -> Iterator[Call]:
    """A block's projection to q, k and v. FP8 pays for quantising its rows, which the engine mostly fuses."""
    make = Maker(0, device, torch.bfloat16)
    width = shape.heads * shape.head_dim
    plain = nn.Linear(width, 3 * width, device="meta")
    plain.weight = nn.Parameter(make.normal(3 * width, width) / width**0.5)
    plain.bias = nn.Parameter(make.normal(3 * width) / 10)
    layer = Fp8Linear(plain) if is_fp8 else plain
    _require(tensor_core_problem(plain.weight, torch.bfloat16))
    x = make.normal(1, shape.rows, width)
    expected = F.linear(x.double(), plain.weight.double(), plain.bias.double())
    for rows in shape.row_counts:
        call = Call(f"{rows} rows", partial(layer, x[:, :rows]), expected[:, :rows], timed_as=rows)
        yield call._replace(tolerance=EIGHT_BIT_TOLERANCE) if is_fp8 else call


def _with_races_and_a_graph(calls: Iterator[Call]) -> Iterator[Call]:
    *others, largest = calls
    yield from others
    yield largest._replace(repeats=RACE_REPEATS)
    if largest.expected.is_cuda:
        yield Call("in a CUDA graph", partial(_replayed, largest.run), largest.expected, repeats=0)


def _replayed(run: Callable[[], Tensor]) -> Tensor:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run()
    out.fill_(math.nan)
    graph.replay()
    torch.cuda.synchronize()
    return out


def _require(problem: str | None) -> None:
    if problem:
        raise UnavailableError(problem)
