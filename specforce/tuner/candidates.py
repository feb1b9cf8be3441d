"""What the tuner tries: each candidate, and the call that checks and times it."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.attention import cudnn, hopper, int8
from ..ops.attention.call import AttentionCall
from ..ops.attention.cudnn import MAX_SPLITS, rank_splits
from ..ops.attention.hopper import HEAD_DIMS
from ..ops.backends import arch_of, kernels
from ..ops.int8_cache import Int8KV
from ..ops.linear import Fp8Linear, stream_problem, tensor_core_problem
from ..ops.testing import references
from ..ops.testing.cases import Maker
from ..ops.testing.works import example_ranges
from ..ops.tuning import BUCKET, FEW_ROWS, Shape, bucket
from ..triton_kernels import target
from ..triton_kernels.attention.plan import FOR_FEW, FOR_HOPPER, FOR_INT8, FOR_MANY, HopperTiles, Tiles, pick_tiles
from ..utils.arithmetic import cdiv
from .trial import Call, Candidate, UnavailableError

EDGE_LENGTHS = (0, 1, 128, 129)  # key counts: none, one, and both sides of a tile's edge
EIGHT_BIT_TOLERANCE = 6e-2  # rounding one operand to e4m3 costs 2.7 %, and two 3.7 %
BASELINES: dict[str, tuple[str, str, dict[str, Any]]] = {  # each one's module, function and fastest options
    "FlashAttention-2": ("flash_attn", "flash_attn_func", {}),
    "FlashAttention-3": ("flash_attn_interface", "flash_attn_func", {"num_splits": 0}),
    "FlashAttention-4": ("flash_attn.cute", "flash_attn_func", {"num_splits": 0}),
    "SageAttention": ("sageattention", "sageattn", {"tensor_layout": "NHD"}),
}
WIDEST_HEAD = 128  # tiles that fit it fit every model, so only such heads try others than the defaults
KERNELS = {"FlashAttention-3": "flash"}  # the record's name for a baseline, where it is not its own


class _Attention:
    """Seeded q, k and v, and calls of an attention kernel on them."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        make = Maker(0, device, shape.torch_dtype)
        self.shape = shape
        self.ints = make.integers
        self.q = make.normal(1, shape.rows, shape.heads, shape.head_dim)
        self.k, self.v = (make.normal(1, shape.heads, shape.keys, shape.head_dim).transpose(1, 2) for _ in range(2))
        self.ranges = {"key_ranges": example_ranges(shape.keys, shape.heads).to(device)}
        self.scale = shape.head_dim**-0.5

    def call(self, **fields: Any) -> AttentionCall:
        return AttentionCall(self.q, self.k, self.v, self.scale)._replace(**fields)

    def expected(self, q: Tensor, **options: Any) -> Tensor:
        return references.active_attention(q, self.k, self.v, **options)[0]

    def timed(self, prepare: Callable[[Tensor], Callable[[], Tensor]], row_counts: Sequence[int]) -> Iterator[Call]:
        """Yield a timed call for each row count. `prepare` makes the call for some rows of q, off the clock."""
        expected = self.expected(self.q[:, : max(row_counts)])
        for rows in row_counts:
            yield Call(f"{rows} rows", prepare(self.q[:, :rows]), expected[:, :rows], timed_as=rows)

    def ours(
        self, launch: Callable[[AttentionCall], Tensor], row_counts: Sequence[int], **fields: Any
    ) -> Iterator[Call]:
        """Yield calls of one of our kernels with these `fields`, and the key count on the device as in the engine."""
        call = self.call(**fields)

        def attend(q: Tensor, kv_len: Tensor) -> Tensor:
            return launch(call._replace(q=q, kv_len=kv_len))

        q = self.q[:, : min(max(row_counts), BUCKET + 2)]
        for keys in (keys for keys in EDGE_LENGTHS if keys < self.shape.keys):
            yield Call(f"{keys} keys", partial(attend, q, self.ints(keys)), self.expected(q, kv_len=keys))
        yield from self.timed(lambda q: partial(attend, q, self.ints(self.shape.keys)), row_counts)


def triton_calls(shape: Shape, tiles: Any, row_counts: Sequence[int], device: torch.device) -> Iterator[Call]:
    from triton.runtime.errors import OutOfResources

    data = _Attention(shape, device)

    def launch(call: AttentionCall) -> Tensor:
        try:
            return kernels().plain_attention(call, tiles)
        except OutOfResources as error:
            raise UnavailableError(f"these tiles need more {error.name} than the GPU has") from None

    return data.ours(launch, row_counts)


def hopper_calls(shape: Shape, tiles: Any, row_counts: list[int], repeats: int, device: torch.device) -> Iterator[Call]:
    """Yield a call of the Hopper kernel in every form in which `auto` would launch it."""
    _require(hopper.device_problem(device))
    data = _Attention(shape, device)
    launch = partial(hopper.launcher(), tiles=tiles)
    yield from _with_races(data.ours(launch, row_counts), repeats)

    q = data.q[:, : 2 * BUCKET + 2]
    rows = q.shape[1]
    index = torch.arange(rows, dtype=torch.int32, device=device).flip(0)[None]
    listed = data.expected(q, **data.ranges)
    listed[:, :1] = 0
    call = data.call(q=q, q_len=data.ints(rows - 1), row_index=index, **data.ranges)
    yield Call("rows by index, on key ranges", partial(launch, call), listed)

    keys = shape.keys // 2
    bias = torch.full((2,), 5.0, device=device)
    k, v = (torch.cat([x, x.flip(1)]) for x in (data.k, data.v))
    videos = zip(q.split([rows // 3, rows - rows // 3], 1), k.split(1), v.split(1), strict=True)
    packed = torch.cat([references.active_attention(*video, keys, None, bias)[0] for video in videos], 1)
    lengths = {"kv_len": data.ints(keys, keys), "q_len": data.ints(rows // 3, rows - rows // 3)}
    call = data.call(q=q, k_cache=k, v_cache=v, **lengths, last_key_bias=bias, packed=True)
    yield Call("packed videos with a bias", partial(launch, call), packed)


def int8_calls(shape: Shape, tiles: Any, row_counts: list[int], repeats: int, device: torch.device) -> Iterator[Call]:
    _require(int8.device_problem(device))
    data = _Attention(shape, device)
    launch = partial(int8.run_int8, tiles=tiles)

    def in_8_bits() -> dict[str, Tensor]:
        store = Int8KV(data.k, data.v, shape.keys, backend="triton")
        return {
            "k_cache": store.keys[0],
            "v_cache": store.values[0],
            "k_scale": store.key_scale[0],
            "v_scale": store.value_scale[0],
        }

    calls = [*_with_races(data.ours(launch, row_counts, **in_8_bits()), repeats)]
    *_, ranged = data.ours(launch, row_counts[:1], **in_8_bits(), **data.ranges)
    calls.append(Call("key ranges", ranged.run, data.expected(data.q[:, : row_counts[0]], **data.ranges)))
    data.v = data.v + data.v[:, :1]  # sums that lose bits show only where they grow
    *_, largest = data.ours(launch, [shape.rows], **in_8_bits())
    calls.append(largest._replace(label="an offset in v", timed_as=None))
    return (call._replace(tolerance=EIGHT_BIT_TOLERANCE) for call in calls)


def cudnn_calls(shape: Shape, splits: dict[int, int], device: torch.device) -> Iterator[Call]:
    """Yield cuDNN's calls, with these splits by row count.

    q is padded and copied off the clock, because the engine's cache write does that at no extra cost.
    """
    data = _Attention(shape, device)
    _require(cudnn.cudnn_problem(data.q, data.k, data.v))

    def prepare(q: Tensor) -> Callable[[], Tensor]:
        copies = cudnn.padded_copies(q, splits[q.shape[1]])
        return partial(cudnn.attend_copies, copies, data.k, data.v, data.scale, q.shape[1])

    return data.timed(prepare, list(splits))


def library_attention(name: str, device: torch.device) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Return another library's attention function, which takes q, k and v [B, N or S, H, D]."""
    module, function, options = BASELINES[name]
    _require(None if device.type == "cuda" else f"{name} needs a CUDA device")
    try:
        attend = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError) as error:
        raise UnavailableError(f"{name} is not installed ({error})") from None
    if name == "FlashAttention-4" and torch.cuda.get_device_capability(device)[0] not in (10, 11):
        options = {}  # it splits the keys only on Blackwell

    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        result = attend(q, k, v, **options)
        return result[0] if isinstance(result, tuple) else result  # some add the log-sum-exp

    return call


def baseline_calls(shape: Shape, name: str, device: torch.device) -> Iterator[Call]:
    attend = library_attention(name, device)
    data = _Attention(shape, device)
    for call in data.timed(lambda q: partial(attend, q, data.k, data.v), shape.row_counts):
        yield call._replace(tolerance=EIGHT_BIT_TOLERANCE) if name == "SageAttention" else call


def linear_calls(shape: Shape, is_fp8: bool, device: torch.device) -> Iterator[Call]:
    """Yield calls of a block's projection to q, k and v. FP8 pays for quantising, which the engine mostly fuses."""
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
        yield call._replace(tolerance=EIGHT_BIT_TOLERANCE, in_graph=not stream_problem(device)) if is_fp8 else call


def _with_races(calls: Iterator[Call], repeats: int) -> Iterator[Call]:
    """Yield the calls, and repeat the largest, because a race between warps may show only now and then."""
    *others, largest = calls
    yield from others
    yield largest._replace(repeats=repeats)


def _require(problem: str | None) -> None:
    if problem:
        raise UnavailableError(problem)


def candidates_for(shape: Shape, device: torch.device, sms: int) -> list[Candidate]:
    gpu = _target(device, sms)
    few = [rows for rows in shape.row_counts if rows <= FEW_ROWS]
    many = [rows for rows in shape.row_counts if rows > FEW_ROWS]
    defaults = [_triton(shape, pick_tiles(gpu, rows[0], 2, shape.head_dim), rows) for rows in (many, few) if rows]
    is_hopper = gpu.arch == 90 and gpu is not target.INTERPRETER and shape.head_dim in HEAD_DIMS
    int8_tiles = FOR_INT8.get(gpu.arch, []) if shape.head_dim in HEAD_DIMS else []

    candidates = [*defaults, *(_plain_int8(shape, tiles) for tiles in int8_tiles[:1])]
    if is_hopper:
        candidates += [_gluon(kernel, shape, HopperTiles(), shape.row_counts) for kernel in ("hopper", "int8")]
    if device.type == "cuda":
        candidates += _cudnn(shape, sms)
        for dtype in ("bf16", "fp8"):
            name = f"linear {dtype}"
            candidates.append(Candidate(name, name, {}, partial(linear_calls, shape, dtype == "fp8")))
        for name, (module, _, _) in BASELINES.items():
            if importlib.util.find_spec(module.partition(".")[0]):
                candidates.append(Candidate(name, KERNELS.get(name, name), {}, partial(baseline_calls, shape, name)))
    if shape.head_dim == WIDEST_HEAD:
        if is_hopper:
            for kernel in ("hopper", "int8"):
                candidates += [_gluon(kernel, shape, tiles, shape.row_counts) for tiles in FOR_HOPPER]
        candidates += [_plain_int8(shape, tiles) for tiles in int8_tiles]
        candidates += [_triton(shape, tiles, many) for tiles in FOR_MANY if many]
        candidates += [_triton(shape, tiles, few) for tiles in FOR_FEW]
    return list({candidate.name: candidate for candidate in candidates}.values())


def few_candidates(shape: Shape, device: torch.device, sms: int) -> list[Candidate]:
    """Return a short trial's candidates: the three kernels of `auto`, with default tiles, at up to four row counts."""
    rows = sorted({min(bucket(cdiv(shape.rows, part)), shape.rows) for part in (16, 4, 2, 1)})
    splits = {count: _promising_splits(shape, count, sms)[0] for count in rows}
    return [
        _triton(shape, pick_tiles(_target(device, sms), rows[0], 2), rows),
        _gluon("hopper", shape, HopperTiles(), rows, repeats=100),
        Candidate("cudnn", "cudnn", {str(n): splits[n] for n in rows}, partial(cudnn_calls, shape, splits)),
    ]


def _target(device: torch.device, sms: int) -> target.Target:
    """Return the target without asking Triton, which would take a CUDA context.

    A GPU in exclusive mode has only one.
    """
    if target.INTERPRETED:
        return target.INTERPRETER
    return target.Target(arch_of(device), sms, row_tile=0)


def _triton(shape: Shape, tiles: Tiles, row_counts: list[int]) -> Candidate:
    kernel = "triton few" if row_counts[0] <= FEW_ROWS else "triton many"
    name = f"{kernel} rows, {tiles.rows}x{tiles.keys}, {tiles.stages} stages"
    return Candidate(name, kernel, tiles._asdict(), partial(triton_calls, shape, tiles, row_counts))


def _plain_int8(shape: Shape, tiles: Tiles) -> Candidate:
    name = f"int8, {tiles.rows}x{tiles.keys}, {tiles.stages} stages"
    return Candidate(name, "int8", tiles._asdict(), partial(int8_calls, shape, tiles, shape.row_counts, 5))


def _gluon(kernel: str, shape: Shape, tiles: HopperTiles, row_counts: list[int], repeats: int = 1000) -> Candidate:
    name = f"{kernel}, {tiles.stages} stages{'' if tiles.turns else ', no turns'}"
    make = hopper_calls if kernel == "hopper" else int8_calls
    return Candidate(name, kernel, tiles._asdict(), partial(make, shape, tiles, row_counts, repeats))


def _cudnn(shape: Shape, sms: int) -> list[Candidate]:
    """Return cuDNN's candidates. Each shape costs a cuDNN plan, so a row count tries 1 and its two best splits only."""
    promising = {rows: _promising_splits(shape, rows, sms) for rows in shape.row_counts}
    candidates = []
    for splits in dict.fromkeys([1, *promising[shape.rows], *range(2, MAX_SPLITS + 1)]):
        if row_counts := [rows for rows, best in promising.items() if splits in (1, *best)]:
            make = partial(cudnn_calls, shape, dict.fromkeys(row_counts, splits))
            candidates.append(Candidate(f"cudnn, split in {splits}", "cudnn", {"splits": splits}, make))
    return candidates


def _promising_splits(shape: Shape, rows: int, sms: int) -> list[int]:
    return list(rank_splits(shape.heads * bucket(rows) // BUCKET, shape.keys, sms)[:2])
