"""The kernels' cases: seeded inputs, a float64 reference, a tolerance, and the work that the result needs."""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..ops.int8_cache import Int8Store
from . import references

INT8_TOLERANCE = 0.05  # against float64 on Gaussian data, where rounding alone costs 0.04
Inputs = dict[str, Any]
F32 = torch.float32
THREE = 3  # query heads to a head of keys, videos that share rows or a cache, and parts to merge


def filled_store(k_cache: Tensor, v_cache: Tensor, backend: str) -> Int8Store:
    """One layer that holds these keys and values [B, S, H, D]."""
    B, S, H, D = k_cache.shape
    store = Int8Store(1, (B, S, H, D), k_cache.dtype, k_cache.device)
    store.begin_video()
    slots = torch.arange(B * S, device=k_cache.device)[None]
    cos = k_cache.new_ones((1, B * S, D // 2), dtype=torch.float32)
    k, v = (x.reshape(1, B * S, H, D) for x in (k_cache, v_cache))
    store.store(0, (k, k, v), (slots, cos, torch.zeros_like(cos)), (None, None, 0.0), backend, sets_scales=slots[0, :B])
    return store


def int8_call(q: Tensor, k_cache: Tensor, v_cache: Tensor, backend: str) -> Callable[[], Tensor]:
    """Attention alone: the cache is written beforehand. "triton" is the Hopper kernel, and "torch" its definition."""
    store = filled_store(k_cache, v_cache, backend)
    kv_len = q.new_full((len(q),), k_cache.shape[1], dtype=torch.int32)
    return lambda: store.attention(0, q.flatten(0, 1)[None], kv_len, None, None, backend).view(q.shape)


class Shape(NamedTuple):
    chunk: tuple[int, int, int]  # frames, rows and columns of tokens
    keys: int
    heads: int
    head_dim: int
    dtype: torch.dtype
    logits: tuple[int, int, int]  # for spec_verify: sentences, drafted tokens + 1, vocabulary


class Maker:
    """Seeded tensors. They are drawn on the CPU, so a case has the same values on every device."""

    def __init__(self, seed: int, device: torch.device | str, dtype: torch.dtype) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.device = device
        self.dtype = dtype

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, dtype or self.dtype)

    def named(self, names: str, *shape: int, dtype: torch.dtype | None = None) -> Inputs:
        return {name: self.normal(*shape, dtype=dtype) for name in names.split()}

    def caches(self, slots: int, heads: int, head_dim: int, videos: int = 1) -> Inputs:
        """Stored head by head, as the engine's are."""
        return {name: self.normal(videos, heads, slots, head_dim).transpose(1, 2) for name in ("k_cache", "v_cache")}

    def angles(self, *shape: int) -> Inputs:
        angles = self.normal(*shape, dtype=F32)
        return {"cos": angles.cos(), "sin": angles.sin()}

    def integers(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def index(self, rows: int, of: int) -> Tensor:
        return torch.randperm(of, generator=self.generator)[None, :rows].sort()[0].to(self.device, torch.int32)

    def mask(self, rows: int, of: int) -> Tensor:
        return (torch.randperm(of, generator=self.generator)[None] < rows).to(self.device)


class Work(NamedTuple):
    name: str  # the op, and after a dot what differs from its usual call
    make: Callable[[Maker], Inputs]
    bytes: int  # read and written
    flops: int = 0


def attention_work(shape: Shape, N: int, with_forms: bool) -> Iterator[Work]:
    """The forms are those that other samplers need and our engine does not."""
    chunk, S, H, D, dtype, _ = shape
    tokens = math.prod(chunk)

    def work(name: str, more: Any = None, kv_heads: int = H, width: int = D, videos: int = 1, extra: int = 0) -> Work:
        def inputs(make: Maker) -> Inputs:
            usual = make.named("q", 1, N, H, width) | make.caches(S, kv_heads, width, videos)
            return usual | (more(make) if more else {})

        return Work(name, inputs, 2 * (N * H + S * kv_heads) * width * dtype.itemsize + extra, 4 * N * S * H * width)

    def packed(make: Maker) -> Inputs:
        offsets = [N * video**2 // THREE**2 for video in range(THREE + 1)]
        return {"q": make.normal(N, H, D), "cu_seqlens_q": make.integers(*offsets)}

    def parts(make: Maker) -> Inputs:
        return {"outs": list(make.normal(THREE, 1, N, H, D)), "lses": list(make.normal(THREE, 1, H, N, dtype=F32))}

    yield work("active_attention")
    yield work("masked_attention", lambda make: make.named("q out", 1, tokens, H, D) | {"active": make.mask(N, tokens)})
    if with_forms:
        lse_bytes = 4 * N * H
        yield work("active_attention.lse", lambda make: {"return_lse": True}, extra=lse_bytes)
        yield work("active_attention.out", lambda make: {"out": make.normal(1, H, N, D).transpose(1, 2)})
        yield work("active_attention.cache_index", lambda make: {"cache_index": make.integers(2)}, videos=THREE)
        yield work("active_attention.gqa", kv_heads=H // THREE)
        for width in (72, 256):  # one that is padded to a power of two, and the widest
            yield work(f"active_attention.d{width}", width=width)
        yield work("varlen_attention", packed, videos=THREE, extra=2 * (THREE - 1) * S * H * D * dtype.itemsize)
        moved = (THREE + 1) * (N * H * D * dtype.itemsize + lse_bytes)
        yield Work("merge_attention", parts, moved, 2 * THREE * N * H * D)


def row_work(shape: Shape, N: int) -> Iterator[Work]:
    chunk, S, H, D, dtype, _ = shape
    tokens = math.prod(chunk)
    width = H * D
    row = width * dtype.itemsize

    def write(make: Maker, slots: int = S, heads: int = H) -> Inputs:
        return make.named("k v", 1, N, H, D) | make.caches(slots, heads, D) | {"slots": make.index(N, tokens)}

    def rotation(make: Maker, norm_width: int) -> Inputs:
        return make.named("q", 1, N, H, D) | make.angles(1, N, D // 2) | make.named("q_weight k_weight", norm_width)

    def cameras(make: Maker, names: str = "matrices") -> Inputs:
        return make.named(names, 1, N, 4, 4, dtype=F32)

    def prope(make: Maker) -> Inputs:
        return rotation(make, D) | write(make, tokens, 2 * H) | cameras(make, "matrices inverses")

    def residual(make: Maker) -> Inputs:
        return make.named("x update", 1, N, width) | make.named("gate weight bias", 1, width, dtype=F32)

    def update(make: Maker) -> Inputs:
        dense = make.named("x draft noise", 1, tokens, 64, dtype=F32)
        return dense | {"flow": make.normal(1, N, 64), "index": make.index(N, tokens), "sigma": 0.9, "next_sigma": 0.8}

    def indexed(make: Maker, name: str) -> Inputs:
        return {name: make.normal(1, tokens, width), "index": make.index(N, tokens)}

    yield Work("kv_write", write, 4 * N * row)
    yield Work("qk_rope_kv_write", lambda make: write(make) | rotation(make, width), N * (6 * row + 4 * D))
    yield Work("prope_kv_write", prope, N * (9 * row + 4 * D + 128))
    yield Work("project_heads", lambda make: make.named("x", 1, N, H, D) | cameras(make), N * (2 * row + 64))
    yield Work("residual_norm", residual, 4 * N * row)
    yield Work("rms_norm", lambda make: make.named("x", 1, N, width) | make.named("weight", width), 2 * N * row)
    yield Work("draft_update", update, N * 64 * (16 + dtype.itemsize))
    yield Work("gather_rows", lambda make: indexed(make, "x"), 2 * N * row)
    yield Work("scatter_rows", lambda make: make.named("rows", 1, N, width) | indexed(make, "out"), 2 * N * row)


def _refresh_work(shape: Shape) -> Work:
    """Four layers, with two thirds of a chunk committed and half of those at the last step."""
    L = 4
    N = math.prod(shape.chunk)
    M = 2 * N // 3
    width = 2 * shape.heads * shape.head_dim  # of a key with its value
    inputs = width + 129
    rank = width // 12

    def refresh(make: Maker) -> Inputs:
        return {
            "features": make.normal(N, 129),
            "saved": make.normal(L, N, width),
            **make.caches(N, shape.heads, shape.head_dim, videos=L),
            "index": make.index(M, N)[0],
            "is_new": make.mask(N // 2, N)[0],
            "slots": make.index(N, N)[0].flip(0),
            **make.angles(N, shape.head_dim // 2),
            "down": make.normal(L, inputs, rank) / inputs**0.5,
            "up": make.normal(L, rank, width) / rank**0.5,
        }

    moved = L * (5 * M * width // 2 + (inputs + width) * rank) * shape.dtype.itemsize
    return Work("kv_refresh", refresh, moved, flops=2 * L * M * (inputs + width) * rank)


def chunk_work(shape: Shape) -> Iterator[Work]:
    F, H, W = shape.chunk
    tokens = math.prod(shape.chunk)

    def drafts(make: Maker) -> Inputs:
        draft, reference = (make.normal(1, 16, frames, 2 * H, 2 * W, dtype=F32) for frames in (F, 1))
        return {"draft": draft, "reference": reference, "radius": 1}

    def commit(make: Maker) -> Inputs:
        scores = make.normal(1, F, H, W, dtype=F32)
        middle = references.smooth_scores(scores)[0].flatten().sort()[0][tokens // 2 - 8 : tokens // 2 + 8]
        widest = middle.diff().argmax()  # the threshold goes where rounding cannot decide
        threshold = float(middle[widest] + middle[widest + 1]) / 2
        return {"scores": scores, "active": make.mask(tokens * 3 // 4, tokens).view_as(scores), "threshold": threshold}

    def positions(make: Maker) -> Inputs:
        grid = torch.cartesian_prod(torch.arange(1000, 1000 + F), torch.arange(H), torch.arange(W))
        return {"positions": grid[None].to(make.device), "head_dim": shape.head_dim}

    def drafted(make: Maker) -> Inputs:
        logits = make.normal(*shape.logits)
        ranks = torch.randint(4, (*shape.logits[:2], 1), generator=make.generator).to(make.device)
        ranked = logits.argsort(dim=2, descending=True, stable=True)
        return {"logits": logits, "draft": ranked.gather(2, ranks)[:, :-1, 0]}

    yield _refresh_work(shape)
    yield Work("spec_verify", drafted, math.prod(shape.logits) * shape.dtype.itemsize)
    yield Work("draft_scores", drafts, 256 * (tokens + H * W) + 4 * tokens)
    yield Work("smooth_scores", lambda make: {"scores": make.normal(1, F, H, W, dtype=F32)}, 8 * tokens)
    yield Work("commit", commit, 10 * tokens)
    yield Work("rope_angles", positions, tokens * (24 + 4 * shape.head_dim))


ACTIVE_PERCENTS = (0, 1, 3, 11, 25, 50, 100)  # 0 is a single row; 11 is 515 rows of the 1.3B chunk
TOLERANCES = {torch.bfloat16: 6e-3, torch.float16: 8e-4, torch.float32: 1e-5}  # of the error's norm over the result's
WRITTEN = {  # by the ops that return nothing, or not all that they write
    "kv_refresh": ("k_cache", "v_cache", "saved"),
    "kv_write": ("k_cache", "v_cache"),
    "qk_rope_kv_write": ("k_cache", "v_cache"),
    "prope_kv_write": ("k_cache", "v_cache"),
    "project_heads": ("x",),
    "draft_update": ("x", "draft"),
}
PLAIN_PYTORCH = ("gather_rows", "scatter_rows", "rope_angles")
SHAPES = {  # the first is 480x832 under LongLive's full window
    "wan-1.3b": Shape((3, 30, 52), 18720, 12, 128, torch.bfloat16, (8, 26, 256000)),
    "small": Shape((3, 6, 10), 1440, 3, 64, torch.bfloat16, (2, 5, 3000)),
}


@dataclass(frozen=True)
class Case:
    """One call of one op.

    id:           stable across releases: "op/shape/percent active", or with a form, "op.form/shape/percent active"
    op:           its name in `specforce.ops`
    flops, bytes: the useful work: matmuls of active rows with live keys, and one pass over what must be moved
    tolerance:    for `check`
    form:         empty for the op's usual call; else what differs from that, such as "gqa"
    """

    id: str
    op: str
    flops: int
    bytes: int
    tolerance: float
    _dtype: torch.dtype
    _make: Callable[[Maker], dict[str, Any]]
    form: str = ""

    @property
    def backends(self) -> tuple[str, ...]:
        """Those that the op has, whether or not they run on this machine."""
        if self.op in PLAIN_PYTORCH:
            return ("torch",)
        if self.form:
            return ("torch", "triton")
        return ("torch", "triton", *{"commit": ["cuda"], "active_attention": ["cudnn"]}.get(self.op, []))

    def inputs(self, device: torch.device | str = "cpu") -> dict[str, Any]:
        """Fresh keyword arguments for the op."""
        return self._make(Maker(zlib.crc32(self.id.encode()), device, self._dtype))

    def run(self, inputs: dict[str, Any], backend: str = "auto") -> tuple[Tensor, ...]:
        """Call the op: what it returns, then what it wrote in place."""
        if backend not in ("auto", *self.backends):
            raise ValueError(f"backend must be auto or one of {self.backends} for {self.op}; got {backend!r}")
        options = {} if self.op in PLAIN_PYTORCH else {"backend": backend}
        return self.outputs(inputs, getattr(ops, self.op)(**inputs, **options))

    def outputs(self, inputs: dict[str, Any], returned: Tensor | Sequence[Tensor] | None) -> tuple[Tensor, ...]:
        """The same for another implementation, from what it returned."""
        written = tuple(inputs[name] for name in WRITTEN.get(self.op, ()))
        if isinstance(returned, Tensor):
            return (returned, *written)
        return (*(returned or ()), *written)

    def reference(self, inputs: dict[str, Any]) -> tuple[Tensor, ...]:
        """What `run` should give, in float64. Call it first, as `run` may write to its inputs."""
        return getattr(references, self.op)(**inputs)

    def check(self, outputs: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
        """The largest relative error. Raises AssertionError if it passes the tolerance; integers must be equal."""
        errors = [relative_error(got, want) for got, want in zip(outputs, expected, strict=True)]
        if not all(error <= self.tolerance for error in errors):
            raise AssertionError(f"{self.id}: relative errors {errors}, above the tolerance of {self.tolerance}")
        return max(errors)


def relative_error(got: Tensor, want: Tensor) -> float:
    if got.shape != want.shape or not want.is_floating_point():
        return 0.0 if torch.equal(got, want) else math.inf
    return float((got.double() - want).norm() / want.norm().clamp_min(1e-30))


def kernel_cases(shape: str = "wan-1.3b") -> list[Case]:
    """Every op's cases, from one row to all of a chunk's, at the shape "wan-1.3b" or "small"."""
    if shape not in SHAPES:
        raise ValueError(f"shape must be one of {', '.join(SHAPES)}; got {shape!r}")
    return cases_of(shape, SHAPES[shape])


def cases_of(shape: str, sizes: Shape) -> list[Case]:
    cases = []
    for percent in ACTIVE_PERCENTS:
        rows = max(1, math.ceil(math.prod(sizes.chunk) * percent / 100))
        works = [*row_work(sizes, rows), *attention_work(sizes, rows, with_forms=percent in (11, 100))]
        for name, make, moved, flops in [*works, *(chunk_work(sizes) if percent == 100 else ())]:
            op, _, form = name.partition(".")
            tolerance = TOLERANCES[F32 if op.startswith(("draft", "smooth", "commit", "rope")) else sizes.dtype]
            cases.append(Case(f"{name}/{shape}/{percent}", op, flops, moved, tolerance, sizes.dtype, make, form))
    return sorted(cases, key=lambda case: (case.op, case.form))
