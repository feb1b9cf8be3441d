"""The kernels' cases: seeded inputs, a float64 reference, a tolerance, and the work that the result needs."""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import ops
from ...utils.checks import check_keywords
from ..attention.hopper import HEAD_DIMS
from ..attention.plain import KERNEL_HEADS
from ..checks import FLOATS, MAX_WIDTH, check_int
from ..linear import quantise_rows_torch
from . import references

INT8_TOLERANCE = 0.05  # against float64, where rounding alone costs 0.04
Inputs = dict[str, Any]
F32 = torch.float32
THREE = 3  # videos that share rows or a cache, and parts to merge
TEXT_SLOTS = 512
TEXT_KEYS = 61  # a prompt of usual length, and the key that stands for its padding


class Shape(NamedTuple):
    chunk: tuple[int, ...]  # frames, rows and columns of tokens
    keys: int
    heads: int
    head_dim: int
    dtype: torch.dtype
    logits: tuple[int, int, int]  # for spec_verify: sentences, drafted tokens + 1, vocabulary
    picture: tuple[int, int, int, int]  # for the VAE's ops: videos, frames, height, width


class Maker:
    """Seeded tensors. They are drawn on the CPU, so a case has the same values on every device."""

    def __init__(self, seed: int, device: torch.device | str, dtype: torch.dtype) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.device = device
        self.dtype = dtype

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, dtype or self.dtype)

    def uneven(self, *shape: int, dtype: torch.dtype | None = None, gain: float = 4, offset: float = 2) -> Tensor:
        """With outlier channels and offsets, which show what narrow sums and scales lose."""
        x = self.normal(*shape, dtype=dtype)
        x[..., 1::32] *= gain
        x[..., 2::16] += offset
        return x

    def named(self, names: str, *shape: int, dtype: torch.dtype | None = None) -> Inputs:
        return {name: self.uneven(*shape, dtype=dtype) for name in names.split()}

    def queries(self, *shape: int) -> Inputs:
        """Small in the keys' outlier channels, so that logits keep a variance of about 1."""
        return {"q": self.uneven(*shape, gain=1 / 4, offset=0)}

    def caches(self, slots: int, heads: int, head_dim: int, videos: int = 1) -> Inputs:
        """Stored head by head, as the engine's are."""
        return {name: self.uneven(videos, heads, slots, head_dim).transpose(1, 2) for name in ("k_cache", "v_cache")}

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


def example_ranges(keys: int, heads: int) -> Tensor:
    """As under Forcing-KV. Of 12 frames, each head reads the first and the last four, and odd ones six strips too."""
    strip = keys // 72
    strips = [(n * strip, (n + 1) * strip) for n in range(30, 48, 3)]
    first, last = (0, keys // 12), (2 * keys // 3, keys)
    return torch.tensor([[[first, *(strips if head % 2 else [(0, 0)] * 6), last] for head in range(heads)]]).int()


def attention_work(shape: Shape, N: int, with_forms: bool) -> Iterator[Work]:
    chunk, S, H, D, dtype, *_ = shape
    tokens = math.prod(chunk)
    offsets = [N * video**2 // THREE**2 for video in range(THREE + 1)]
    rows_bytes = 2 * N * H * D * dtype.itemsize

    def work(name: str, more: Any = None, kv_heads: int = H, width: int = D, videos: int = 1, extra: int = 0) -> Work:
        def inputs(make: Maker) -> Inputs:
            usual = make.queries(1, N, H, width) | make.caches(S, kv_heads, width, videos)
            return usual | (more(make) if more else {})

        return Work(name, inputs, 2 * (N * H + S * kv_heads) * width * dtype.itemsize + extra, 4 * N * S * H * width)

    def masked(make: Maker) -> Inputs:
        out = make.uneven(1, tokens, H, D, offset=2 * S**0.5) / S**0.5  # as large as a result, or it would hide errors
        return {"out": out, "active": make.mask(N, tokens)}

    def varlen(make: Maker) -> Inputs:
        return make.queries(N, H, D) | {"cu_seqlens_q": make.integers(*offsets)}

    def packed(make: Maker) -> Inputs:
        return {"kv_len": make.integers(*[S] * THREE), "q_len": make.integers(*offsets).diff()}

    def in_8_bits(make: Maker, is_cached: bool = True) -> Inputs:
        k, v = make.caches(S, H, D).values()
        return make.queries(1, N, H, D) | ({"cache": ops.Int8KV(k, v, S)} if is_cached else {"k": k, "v": v})

    def with_ranges(whole: Work) -> Work:
        ranges = example_ranges(S, H)
        share = int(ranges.diff().sum()) / (S * H)
        moved = rows_bytes + round((whole.bytes - rows_bytes) * share)
        named = whole._replace(name=f"{whole.name}.ranges", bytes=moved, flops=round(whole.flops * share))
        return named._replace(make=lambda make: whole.make(make) | {"key_ranges": ranges.to(make.device)})

    def parts(make: Maker) -> Inputs:
        return {"outs": list(make.uneven(THREE, 1, N, H, D)), "lses": list(make.normal(THREE, 1, H, N, dtype=F32))}

    def prompt(make: Maker) -> Inputs:
        k, v = make.caches(TEXT_SLOTS, H, D).values()
        keys = {"k": k, "v": v, "kv_len": make.integers(TEXT_KEYS), "last_key_bias": make.normal(1, dtype=F32)}
        return make.queries(1, N, H, D) | {"q_weight": 1 + make.normal(H * D) / 4} | keys

    yield (usual := work("active_attention"))
    yield work("masked_attention", lambda make: make.queries(1, tokens, H, D) | masked(make))
    if with_forms:
        lse_bytes = 4 * N * H
        yield work("active_attention.lse", lambda make: {"return_lse": True}, extra=lse_bytes)
        yield work("active_attention.out", lambda make: {"out": make.normal(1, H, N, D).transpose(1, 2)})
        yield work("active_attention.cache_index", lambda make: {"cache_index": make.integers(2)}, videos=THREE)
        yield work("active_attention.gqa", kv_heads=H // next((group for group in (3, 2, 5) if H % group == 0), H))
        for width in (72, 256):  # one that is padded to a power of two, and the widest
            yield work(f"active_attention.d{width}", width=width)
        for name, more in (("varlen_attention", varlen), ("segment_attention", packed)):
            yield work(name, more, videos=THREE, extra=2 * (THREE - 1) * S * H * D * dtype.itemsize)
        yield usual._replace(name="int8_attention", make=partial(in_8_bits, is_cached=False))
        yield (cached := Work("int8_cached_attention", in_8_bits, rows_bytes + 2 * S * H * D, usual.flops))
        yield from map(with_ranges, (usual, cached))
        moved = (THREE + 1) * (N * H * D * dtype.itemsize + lse_bytes)
        yield Work("merge_attention", parts, moved, 2 * THREE * N * H * D)
        moved = rows_bytes + 2 * TEXT_KEYS * H * D * dtype.itemsize
        yield Work("cross_attention", prompt, moved, 4 * N * TEXT_KEYS * H * D)


def row_work(shape: Shape, N: int, with_forms: bool) -> Iterator[Work]:
    chunk, S, H, D, dtype, *_ = shape
    tokens = math.prod(chunk)
    width = H * D
    row = width * dtype.itemsize

    def write(make: Maker, slots: int = max(S, tokens), heads: int = H) -> Inputs:
        return make.named("k v", 1, N, H, D) | make.caches(slots, heads, D) | {"slots": make.index(N, tokens)}

    def rotation(make: Maker, norm_width: int) -> Inputs:
        return make.named("q", 1, N, H, D) | make.angles(1, N, D // 2) | make.named("q_weight k_weight", norm_width)

    def merged(make: Maker) -> Inputs:
        """A whole clean chunk and a whole new one, on a full window."""
        rows = 2 * tokens
        inputs = make.queries(1, rows, H, D) | make.named("k v", 1, rows, H, D) | make.caches(max(S, rows), H, D)
        slots = make.integers(*range(rows))[None]
        return inputs | make.angles(1, rows, D // 2) | {"slots": slots, "clean_rows": tokens}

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
        return {name: make.uneven(1, tokens, width), "index": make.index(N, tokens)}

    def fp8_layer(make: Maker) -> Inputs:
        x, x_scales = quantise_rows_torch(make.uneven(1, N, width), gelu=False)
        weight, scales = quantise_rows_torch(make.normal(3 * width, width) / width**0.5, gelu=False)
        return dict(x=x, x_scales=x_scales, weight=weight, weight_scales=scales.T, bias=make.normal(3 * width))

    if with_forms:
        yield Work(
            "quantise_rows", lambda make: {"x": make.uneven(1, N, width, gain=2), "gelu": True}, N * (row + width)
        )
        yield Work("residual_norm_fp8", residual, N * (3 * row + width))
        yield Work("scaled_linear", fp8_layer, N * (width + 3 * row) + 3 * width**2, 6 * N * width**2)
    if tokens == N and with_forms:
        keys = max(S, 2 * N)
        yield Work("merged_attention", merged, 2 * N * (8 * row + 4 * D) + 4 * keys * row, 8 * N * keys * width)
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
    rank = min(width // 12, 256)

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
        draft, reference = (make.uneven(1, 16, frames, 2 * H, 2 * W, dtype=F32) for frames in (F, 1))
        return {"draft": draft, "reference": reference, "radius": 1}

    def commit(make: Maker, top_k: bool = False) -> Inputs:
        scores = make.uneven(1, F, H, W, dtype=F32)
        active = make.mask(max(tokens * 3 // 4, 2), tokens).view_as(scores)
        ranked = references.smooth_scores(scores)[0][active].sort()[0]
        first = max(len(ranked) // 2 - 8, 0)
        below = first + int(ranked[first : first + 16].diff().argmax()) + 1  # the cut goes where rounding cannot decide
        cut = {"count": len(ranked) - below} if top_k else {"threshold": float(ranked[below - 1 : below + 1].mean())}
        return {"scores": scores, "active": active, **cut}

    def positions(make: Maker) -> Inputs:
        grid = torch.cartesian_prod(torch.arange(1000, 1000 + F), torch.arange(H), torch.arange(W))
        return {"positions": grid[None].to(make.device), "head_dim": shape.head_dim}

    def moved_keys(make: Maker) -> Inputs:
        """A sink of one chunk, which moves as a whole."""
        keys = make.caches(tokens, shape.heads, shape.head_dim)["k_cache"]
        return {"k": keys, **make.angles(1, 1, shape.head_dim // 2)}

    def drafted(make: Maker) -> Inputs:
        logits = make.uneven(*shape.logits)
        ranks = torch.randint(4, (*shape.logits[:2], 1), generator=make.generator).to(make.device)
        ranked = logits.argsort(dim=2, descending=True, stable=True)
        return {"logits": logits, "draft": ranked.gather(2, ranks)[:, :-1, 0]}

    def pictures(make: Maker, names: str, vectors: str, channels: int) -> Inputs:
        return make.named(names, *shape.picture, channels) | make.named(vectors, channels)

    def between_winograd_convolutions(make: Maker) -> Inputs:
        videos, _, height, width = shape.picture
        frames = {"residual": 4, "total": 4, "history": 2, "out": 6}
        tensors = {name: make.uneven(videos, count, height, width, 96) for name, count in frames.items()}
        products = list(make.uneven(6, videos, height, width, 96))
        return {
            "inputs": products,
            **make.named("bias gain", 96),
            **tensors,
            "from_winograd": True,
            "to_winograd": True,
        }

    plane = math.prod(shape.picture) * shape.dtype.itemsize
    yield Work("norm_silu", lambda make: pictures(make, "x residual total out", "bias gain", 96), 4 * 96 * plane)
    yield Work("causal_norm_silu", between_winograd_convolutions, 24 * 96 * plane // shape.picture[1])
    yield Work("clamp_pixels", lambda make: pictures(make, "x out", "bias", 3), 2 * 3 * plane)
    yield _refresh_work(shape)
    yield Work("spec_verify", drafted, math.prod(shape.logits) * shape.dtype.itemsize)
    yield Work("draft_scores", drafts, 256 * (tokens + H * W) + 4 * tokens)
    yield Work("smooth_scores", lambda make: make.named("scores", 1, F, H, W, dtype=F32), 8 * tokens)
    yield Work("commit", commit, 10 * tokens)
    yield Work("commit_top_k", partial(commit, top_k=True), 10 * tokens)
    yield Work("compact", lambda make: {"active": make.mask(max(tokens // 3, 1), tokens).view(1, F, H, W)}, 6 * tokens)
    yield Work("rotate_keys", moved_keys, 2 * tokens * shape.heads * shape.head_dim * shape.dtype.itemsize)
    yield Work("rope_angles", positions, tokens * (24 + 4 * shape.head_dim))


def works_at(shape: Shape, percent: int) -> dict[str, Work]:
    arguments = shape, max(1, math.ceil(math.prod(shape.chunk) * percent / 100)), percent in (11, 100)
    works = [*row_work(*arguments), *attention_work(*arguments)]
    if percent == 100:
        works += chunk_work(shape)
    return {work.name: work for work in works}


ACTIVE_PERCENTS = (0, 1, 3, 11, 25, 50, 100)  # 0 is a single row; 11 is 515 rows of the 1.3B chunk
TOLERANCES = {torch.bfloat16: 6e-3, torch.float16: 8e-4, torch.float32: 1e-5}  # of the error's norm over the result's
OWN_TOLERANCES = {  # of the ops whose results have the same precision in any dtype
    **dict.fromkeys(("draft_update", "draft_scores", "smooth_scores", "commit", "rope_angles"), TOLERANCES[F32]),
    **dict.fromkeys(("int8_attention", "int8_cached_attention", "quantise_rows", "residual_norm_fp8"), INT8_TOLERANCE),
    "scaled_linear": 1e-2,  # fast accumulation, and then bfloat16
}
VECTOR_SLACK = 3  # how many times the tolerance a single vector may be off
WRITTEN = {  # by the ops that return nothing, or not all that they write
    "kv_refresh": ("k_cache", "v_cache", "saved"),
    "kv_write": ("k_cache", "v_cache"),
    "qk_rope_kv_write": ("k_cache", "v_cache"),
    "merged_attention": ("k_cache", "v_cache"),
    "prope_kv_write": ("k_cache", "v_cache"),
    "project_heads": ("x",),
    "norm_silu": ("total",),
    "causal_norm_silu": ("total", "history"),
    "draft_update": ("x", "draft"),
}
ON_HOPPER = ("active", "masked", "varlen", "segment", "merged")  # the attention ops, by their first word
PLAIN_PYTORCH = ("gather_rows", "scatter_rows", "rope_angles")
SHAPES = {  # the first is 480x832 under LongLive's full window
    "wan-1.3b": Shape((3, 30, 52), 18720, 12, 128, torch.bfloat16, (8, 26, 256000), (1, 1, 480, 832)),
    "small": Shape((3, 6, 10), 1440, 3, 64, torch.bfloat16, (2, 5, 3000), (1, 2, 6, 10)),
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
    _shape: Shape
    _percent: int
    form: str = ""

    @property
    def backends(self) -> tuple[str, ...]:
        """Those that the op has, whether or not they run on this machine."""
        if self.op in (*PLAIN_PYTORCH, "scaled_linear"):  # `auto` runs the last on cuBLAS
            return ("torch",)
        is_half = self._shape.dtype != F32
        suits_hopper = self._shape.head_dim in HEAD_DIMS and self.form not in ("d72", "d256")
        offered = {
            "triton": suits_hopper or "int8" not in self.op,
            "cuda": self.op in ("commit", "commit_top_k"),
            "cudnn": is_half and self.op == "active_attention" and not self.form,
            "hopper": is_half and suits_hopper and self.op.startswith(ON_HOPPER),
        }
        return ("torch", *(name for name, has in offered.items() if has))

    def inputs(self, device: torch.device | str = "cpu") -> dict[str, Any]:
        """Fresh keyword arguments for the op."""
        work = works_at(self._shape, self._percent)[self.id.partition("/")[0]]
        return work.make(Maker(zlib.crc32(self.id.encode()), device, self._shape.dtype))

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
        if len(outputs) != len(expected):
            raise AssertionError(f"{self.id}: {len(outputs)} outputs, where {len(expected)} are expected")
        errors = [worst_error(got, want) for got, want in zip(outputs, expected, strict=True)]
        if not all(error <= self.tolerance for error in errors):
            raise AssertionError(f"{self.id}: relative errors {errors}, above the tolerance of {self.tolerance}")
        return max(errors)


def relative_error(got: Tensor, want: Tensor) -> float:
    if got.shape != want.shape or not want.is_floating_point():
        return 0.0 if torch.equal(got, want) else math.inf
    return float((got.double() - want).norm() / want.norm().clamp_min(1e-30))


def worst_error(got: Tensor, want: Tensor) -> float:
    """Of the whole, or of the worst vector along the last axis: a wrong head or row vanishes in a large whole."""
    whole = relative_error(got, want)
    if not 0 < whole < math.inf:
        return whole
    sizes = want.square().flatten(0, -2).mean(0).sqrt()
    sizes = sizes.clamp_min(sizes.median().clamp_min(1e-30))  # so that outlier channels do not hide the others
    errors, lengths = ((x / sizes).norm(dim=-1) for x in (got.double() - want, want))
    return max(whole, float((errors / lengths.clamp_min(lengths.median())).max()) / VECTOR_SLACK)


def kernel_cases(shape: str = "wan-1.3b", **changes: Any) -> list[Case]:
    """Every op's cases, from one row to all of a chunk's, at the shape "wan-1.3b" or "small".

    changes:  other `heads`, `head_dim`, `keys`, `chunk` (frames, rows and columns of tokens) or `dtype`. Those that
              differ from the shape's own enter the ids, as in "rms_norm/wan-1.3b,heads=40,dtype=float16/100"
    """
    if shape not in SHAPES:
        raise ValueError(f"shape must be one of {', '.join(SHAPES)}; got {shape!r}")
    check_keywords("kernel_cases", changes, Shape._fields[:-2])
    sizes = SHAPES[shape]._replace(**changes)
    sizes = sizes._replace(chunk=tuple(check_int("each side of chunk", side, 1) for side in sizes.chunk))
    width = check_int("heads", sizes.heads, 1) * check_int("head_dim", sizes.head_dim)
    if len(sizes.chunk) != 3 or math.prod(sizes.chunk) < 2 or check_int("keys", sizes.keys) < 2:
        raise ValueError(f"a case needs a chunk of three sides, two tokens and two keys; got {changes}")
    if sizes.head_dim not in KERNEL_HEADS or width > MAX_WIDTH or sizes.dtype not in FLOATS:
        raise ValueError(f"a case needs a head_dim of 8, 16 ... 256, rows of up to {MAX_WIDTH} floats; got {changes}")
    texts = {"chunk": "x".join(map(str, sizes.chunk)), "dtype": str(sizes.dtype).removeprefix("torch.")}
    pairs = zip(Shape._fields, sizes, SHAPES[shape], strict=True)
    shape += "".join(f",{name}={texts.get(name, new)}" for name, new, old in pairs if new != old)

    cases = []
    for percent in ACTIVE_PERCENTS:
        for name, work in works_at(sizes, percent).items():
            op, _, form = name.partition(".")
            tolerance = OWN_TOLERANCES.get(op, TOLERANCES[sizes.dtype])
            cases.append(Case(f"{name}/{shape}/{percent}", op, work.flops, work.bytes, tolerance, sizes, percent, form))
    return sorted(cases, key=lambda case: (case.op, case.form))
