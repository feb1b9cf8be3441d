"""The kernels' cases: seeded inputs, a float64 reference, a tolerance, and the work that the result needs."""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import ops
from . import attention_cases, references
from .work import Maker, Shape, Work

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


SHAPES = {
    "wan-1.3b": Shape(
        (3, 30, 52), 18720, 12, 128, torch.bfloat16, (8, 26, 256000)
    ),  # 480x832 under LongLive's full window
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
        works = list(_row_work(sizes, rows))
        if percent == 100:
            works += _chunk_work(sizes)
        if percent in attention_cases.PERCENTS:
            works += attention_cases.attention_work(sizes, rows)
        for work in works:
            dtype = torch.float32 if work.op.startswith(("draft", "smooth", "commit", "rope")) else sizes.dtype
            call = f"{work.op}.{work.form}" if work.form else work.op
            name = f"{call}/{shape}/{percent}"
            cases.append(
                Case(name, work.op, work.flops, work.bytes, TOLERANCES[dtype], sizes.dtype, work.make, work.form)
            )
    return sorted(cases, key=lambda case: (case.op, case.form))


def _row_work(shape: Shape, N: int) -> Iterator[Work]:
    chunk, S, H, D, dtype, _ = shape
    tokens = math.prod(chunk)
    width = H * D
    f32 = torch.float32
    row_bytes = width * dtype.itemsize

    def caches(make: Maker) -> dict[str, Any]:
        return {"k_cache": make.cache(S, H, D), "v_cache": make.cache(S, H, D)}

    def masked(make: Maker) -> dict[str, Any]:
        q = make.normal(1, tokens, H, D)
        return {"q": q, **caches(make), "active": make.mask(N, tokens), "out": torch.zeros_like(q)}

    def write(make: Maker) -> dict[str, Any]:
        return {
            "k": make.normal(1, N, H, D),
            "v": make.normal(1, N, H, D),
            **caches(make),
            "slots": make.index(N, tokens),
        }

    def rope_write(make: Maker) -> dict[str, Any]:
        angles = make.normal(1, N, D // 2, dtype=f32)
        weights = {"q_weight": make.normal(width), "k_weight": make.normal(width)}
        return {"q": make.normal(1, N, H, D), **write(make), "cos": angles.cos(), "sin": angles.sin(), **weights}

    def projection(make: Maker) -> dict[str, Any]:
        return {"x": make.normal(1, N, H, D), "matrices": make.normal(1, N, 4, 4, dtype=f32)}

    def prope_write(make: Maker) -> dict[str, Any]:
        matrices = {name: make.normal(1, N, 4, 4, dtype=f32) for name in ("matrices", "inverses")}
        twice_the_heads = {name: make.cache(tokens, 2 * H, D) for name in ("k_cache", "v_cache")}
        weights = {"q_weight": make.normal(D), "k_weight": make.normal(D)}
        return rope_write(make) | matrices | twice_the_heads | weights

    def residual(make: Maker) -> dict[str, Any]:
        tables = {name: make.normal(1, width, dtype=f32) for name in ("gate", "weight", "bias")}
        return {"x": make.normal(1, N, width), "update": make.normal(1, N, width), **tables}

    def update(make: Maker) -> dict[str, Any]:
        dense = {name: make.normal(1, tokens, 64, dtype=f32) for name in ("x", "draft", "noise")}
        return {**dense, "flow": make.normal(1, N, 64), "index": make.index(N, tokens), "sigma": 0.9, "next_sigma": 0.8}

    def gather(make: Maker) -> dict[str, Any]:
        return {"x": make.normal(1, tokens, width), "index": make.index(N, tokens)}

    def scatter(make: Maker) -> dict[str, Any]:
        return {"rows": make.normal(1, N, width), "index": make.index(N, tokens), "out": make.normal(1, tokens, width)}

    def attention(make: Maker) -> dict[str, Any]:
        return {"q": make.normal(1, N, H, D), **caches(make)}

    attention_flops = 4 * N * S * width
    attention_bytes = 2 * (N + S) * row_bytes
    yield Work("active_attention", attention, bytes=attention_bytes, flops=attention_flops)
    yield Work("masked_attention", masked, bytes=attention_bytes, flops=attention_flops)
    yield Work("kv_write", write, bytes=4 * N * row_bytes)
    yield Work("qk_rope_kv_write", rope_write, bytes=N * (6 * row_bytes + 4 * D))
    yield Work("prope_kv_write", prope_write, bytes=N * (9 * row_bytes + 4 * D + 128))
    yield Work("project_heads", projection, bytes=N * (2 * row_bytes + 64))
    yield Work("residual_norm", residual, bytes=4 * N * row_bytes)
    yield Work(
        "rms_norm", lambda make: {"x": make.normal(1, N, width), "weight": make.normal(width)}, bytes=2 * N * row_bytes
    )
    yield Work("draft_update", update, bytes=N * 64 * (16 + dtype.itemsize))
    yield Work("gather_rows", gather, bytes=2 * N * row_bytes)
    yield Work("scatter_rows", scatter, bytes=2 * N * row_bytes)


def _refresh_work(shape: Shape) -> Work:
    """Four layers, with two thirds of a chunk committed and half of those at the last step."""
    L = 4
    N = math.prod(shape.chunk)
    M = 2 * N // 3
    width = 2 * shape.heads * shape.head_dim  # of a key with its value
    inputs = width + 129
    rank = width // 12

    def refresh(make: Maker) -> dict[str, Any]:
        angles = make.normal(N, shape.head_dim // 2, dtype=torch.float32)
        caches = {
            name: make.normal(L, shape.heads, N, shape.head_dim).transpose(1, 2) for name in ("k_cache", "v_cache")
        }
        return {
            "features": make.normal(N, 129),
            "saved": make.normal(L, N, width),
            **caches,
            "index": make.index(M, N)[0],
            "is_new": make.mask(N // 2, N)[0],
            "slots": make.index(N, N)[0].flip(0),
            "cos": angles.cos(),
            "sin": angles.sin(),
            "down": make.normal(L, inputs, rank) / inputs**0.5,
            "up": make.normal(L, rank, width) / rank**0.5,
        }

    moved = L * (5 * M * width // 2 + (inputs + width) * rank) * shape.dtype.itemsize
    return Work("kv_refresh", refresh, bytes=moved, flops=2 * L * M * (inputs + width) * rank)


def _chunk_work(shape: Shape) -> Iterator[Work]:
    F, H, W = shape.chunk
    tokens = math.prod(shape.chunk)
    f32 = torch.float32

    def drafts(make: Maker) -> dict[str, Any]:
        draft, reference = (make.normal(1, 16, frames, 2 * H, 2 * W, dtype=f32) for frames in (F, 1))
        return {"draft": draft, "reference": reference, "radius": 1}

    def commit(make: Maker) -> dict[str, Any]:
        scores = make.normal(1, F, H, W, dtype=f32)
        middle = references.smooth_scores(scores)[0].flatten().sort()[0][tokens // 2 - 8 : tokens // 2 + 8]
        widest = middle.diff().argmax()  # the threshold goes where rounding cannot decide
        threshold = float(middle[widest] + middle[widest + 1]) / 2
        return {"scores": scores, "active": make.mask(tokens * 3 // 4, tokens).view_as(scores), "threshold": threshold}

    def positions(make: Maker) -> dict[str, Any]:
        grid = torch.cartesian_prod(torch.arange(1000, 1000 + F), torch.arange(H), torch.arange(W))
        return {"positions": grid[None].to(make.device), "head_dim": shape.head_dim}

    def drafted(make: Maker) -> dict[str, Any]:
        logits = make.normal(*shape.logits)
        ranks = torch.randint(4, (*shape.logits[:2], 1), generator=make.generator).to(make.device)
        return {
            "logits": logits,
            "draft": logits.argsort(dim=2, descending=True, stable=True).gather(2, ranks)[:, :-1, 0],
        }

    yield _refresh_work(shape)
    yield Work("spec_verify", drafted, bytes=math.prod(shape.logits) * shape.dtype.itemsize)
    yield Work("draft_scores", drafts, bytes=256 * (tokens + H * W) + 4 * tokens)
    yield Work("smooth_scores", lambda make: {"scores": make.normal(1, F, H, W, dtype=f32)}, bytes=8 * tokens)
    yield Work("commit", commit, bytes=10 * tokens)
    yield Work("rope_angles", positions, bytes=tokens * (24 + 4 * shape.head_dim))
