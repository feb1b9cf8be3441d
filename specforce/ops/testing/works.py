"""Each op's seeded inputs at a model's shape, with the FLOPs and the bytes that its result needs."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import ops
from ..int8_cache import Int8Store
from ..linear import quantise_rows_torch
from . import references

Inputs = dict[str, Any]
F32 = torch.float32
THREE = 3  # the videos that share packed rows or a cache, and the partial results to combine
INT8_CACHE = "keys", "values", "scales", "extremes", "counts"
TEXT_SLOTS = 512
TEXT_KEYS = 61  # a prompt of usual length, and the key that stands for its padding


class Shape(NamedTuple):
    """The sizes of a model and a batch, from which every op's case is made."""

    chunk: tuple[int, ...]  # frames, rows and columns of tokens
    keys: int
    heads: int
    head_dim: int
    dtype: torch.dtype
    logits: tuple[int, int, int]  # for spec_verify: sentences, drafted tokens + 1, vocabulary
    picture: tuple[int, int, int, int]  # for the VAE's ops: videos, frames, height, width
    ffn_dim: int
    batch: int = 1


class Maker:
    """A factory of seeded tensors. They are drawn on the CPU, so a case has the same values on every device."""

    def __init__(self, seed: int, device: torch.device | str, dtype: torch.dtype) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.device = device
        self.dtype = dtype

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, dtype or self.dtype)

    def uneven(self, *shape: int, dtype: torch.dtype | None = None, gain: float = 4, offset: float = 2) -> Tensor:
        """Return normal values with outlier channels and offsets, which expose low-precision sums and scales."""
        x = self.normal(*shape, dtype=dtype)
        x[..., 1::32] *= gain
        x[..., 2::16] += offset
        return x

    def named(self, names: str, *shape: int, dtype: torch.dtype | None = None) -> Inputs:
        return {name: self.uneven(*shape, dtype=dtype) for name in names.split()}

    def queries(self, *shape: int) -> Inputs:
        """Return queries that are small in the keys' outlier channels, so that logits keep a variance of about 1."""
        return {"q": self.uneven(*shape, gain=1 / 4, offset=0)}

    def caches(self, slots: int, heads: int, head_dim: int, videos: int = 1) -> Inputs:
        """Return a key cache and a value cache that are stored head by head, as the engine's are."""
        return {name: self.uneven(videos, heads, slots, head_dim).transpose(1, 2) for name in ("k_cache", "v_cache")}

    def angles(self, *shape: int) -> Inputs:
        angles = self.normal(*shape, dtype=F32)
        return {"cos": angles.cos(), "sin": angles.sin()}

    def integers(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def index(self, rows: int, of: int, videos: int = 1) -> Tensor:
        return self._orders(of, videos)[:, :rows].sort()[0].to(self.device, torch.int32)

    def mask(self, rows: int, of: int, videos: int = 1) -> Tensor:
        return (self._orders(of, videos) < rows).to(self.device)

    def weight(self, outputs: int, *fan_in: int) -> Tensor:
        """Return a layer's weight, which keeps its input's variance."""
        return self.normal(outputs, *fan_in) / math.prod(fan_in) ** 0.5

    def _orders(self, count: int, videos: int) -> Tensor:
        return torch.stack([torch.randperm(count, generator=self.generator) for _ in range(videos)])


class Work(NamedTuple):
    """One form of one op: how to make its inputs, and the bytes and FLOPs that its result needs."""

    name: str  # the op, and after a dot what differs from its usual call
    make: Callable[[Maker], Inputs]
    bytes: int  # read and written
    flops: int = 0

    def times(self, batch: int) -> "Work":
        """Return the work of a batch, given that of one video."""
        return self._replace(bytes=batch * self.bytes, flops=batch * self.flops)


def example_ranges(keys: int, heads: int) -> Tensor:
    """Return key ranges like Forcing-KV's.

    Of 12 frames, each head reads the first and the last four, and odd heads read six strips too.
    """
    strip = keys // 72
    strips = [(n * strip, (n + 1) * strip) for n in range(30, 48, 3)]
    first, last = (0, keys // 12), (2 * keys // 3, keys)
    return torch.tensor([[[first, *(strips if head % 2 else [(0, 0)] * 6), last] for head in range(heads)]]).int()


def attention_work(shape: Shape, N: int, with_forms: bool) -> Iterator[Work]:
    chunk, S, H, D, dtype, *_ = shape
    B = shape.batch
    tokens = max(math.prod(chunk), N)
    ragged = THREE * B  # videos that share the packed rows
    offsets = [B * N * video**2 // ragged**2 for video in range(ragged + 1)]
    rows_bytes = 2 * N * H * D * dtype.itemsize

    def work(name: str, more: Any = None, kv_heads: int = H, width: int = D, videos: int = 1, extra: int = 0) -> Work:
        def inputs(make: Maker) -> Inputs:
            usual = make.queries(B, N, H, width) | make.caches(S, kv_heads, width, videos * B)
            return usual | (more(make) if more else {})

        return Work(name, inputs, 2 * (N * H + S * kv_heads) * width * dtype.itemsize + extra, 4 * N * S * H * width)

    def masked(make: Maker) -> Inputs:
        out = make.uneven(B, tokens, H, D, offset=2 * S**0.5) / S**0.5  # as large as a result, or it would hide errors
        return {"out": out, "active": make.mask(N, tokens, B)}

    def varlen(make: Maker) -> Inputs:
        return make.queries(B * N, H, D) | {"cu_seqlens_q": make.integers(*offsets)}

    def packed(make: Maker) -> Inputs:
        lengths = {"kv_len": make.integers(*[S] * ragged), "q_len": make.integers(*offsets).diff()}
        return make.queries(1, B * N, H, D) | lengths

    def indexed(make: Maker) -> Inputs:
        return {"cache_index": make.integers(*range(2, ragged, THREE))}

    def in_8_bits(make: Maker, is_cached: bool = True) -> Inputs:
        k, v = make.caches(S, H, D, B).values()
        return make.queries(B, N, H, D) | ({"cache": ops.Int8KV(k, v, S)} if is_cached else {"k": k, "v": v})

    def with_ranges(whole: Work) -> Work:
        ranges = example_ranges(S, H)
        share = int(ranges.diff().sum()) / (S * H)
        moved = rows_bytes + round((whole.bytes - rows_bytes) * share)
        named = whole._replace(name=f"{whole.name}.ranges", bytes=moved, flops=round(whole.flops * share))
        return named._replace(make=lambda make: whole.make(make) | {"key_ranges": ranges.to(make.device)})

    def parts(make: Maker) -> Inputs:
        return {"outs": list(make.uneven(THREE, B, N, H, D)), "lses": list(make.normal(THREE, B, H, N, dtype=F32))}

    def prompt(make: Maker) -> Inputs:
        k, v = make.caches(TEXT_SLOTS, H, D, B).values()
        keys = {"k": k, "v": v, "kv_len": make.integers(*[TEXT_KEYS] * B), "last_key_bias": make.normal(B, dtype=F32)}
        return make.queries(B, N, H, D) | {"q_weight": 1 + make.normal(H * D) / 4} | keys

    yield (usual := work("active_attention"))
    yield work("masked_attention", lambda make: make.queries(B, tokens, H, D) | masked(make))
    if with_forms:
        lse_bytes = 4 * N * H
        yield work("active_attention.lse", lambda make: {"return_lse": True}, extra=lse_bytes)
        yield work("active_attention.out", lambda make: {"out": make.normal(B, H, N, D).transpose(1, 2)})
        yield work("active_attention.cache_index", indexed, videos=THREE)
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
    B = shape.batch
    tokens = max(math.prod(chunk), N)
    width = H * D
    row = width * dtype.itemsize

    def write(make: Maker, slots: int = max(S, tokens), heads: int = H) -> Inputs:
        return make.named("k v", B, N, H, D) | make.caches(slots, heads, D, B) | {"slots": make.index(N, tokens, B)}

    def rotation(make: Maker, norm_width: int) -> Inputs:
        return make.named("q", B, N, H, D) | make.angles(B, N, D // 2) | make.named("q_weight k_weight", norm_width)

    def merged(make: Maker) -> Inputs:
        """Make a whole clean chunk and a whole new one, on a full window."""
        rows = 2 * tokens
        inputs = make.queries(B, rows, H, D) | make.named("k v", B, rows, H, D) | make.caches(max(S, rows), H, D, B)
        slots = make.integers(*range(rows)).repeat(B, 1)
        return inputs | make.angles(B, rows, D // 2) | {"slots": slots, "clean_rows": tokens}

    def cameras(make: Maker, names: str = "matrices") -> Inputs:
        return make.named(names, B, N, 4, 4, dtype=F32)

    def prope(make: Maker) -> Inputs:
        return rotation(make, D) | write(make, tokens, 2 * H) | cameras(make, "matrices inverses")

    def residual(make: Maker) -> Inputs:
        return make.named("x update", B, N, width) | make.named("gate weight bias", 1, width, dtype=F32)

    def update(make: Maker) -> Inputs:
        dense = make.named("x draft noise", B, tokens, 64, dtype=F32)
        return dense | {
            "flow": make.normal(B, N, 64),
            "index": make.index(N, tokens, B),
            "sigma": 0.9,
            "next_sigma": 0.8,
        }

    def indexed(make: Maker, name: str) -> Inputs:
        return {name: make.uneven(B, tokens, width), "index": make.index(N, tokens, B)}

    def int8_write(make: Maker) -> Inputs:
        """Make packed rows, and a cache whose scales have settled, as they have after a video's first chunks."""
        slots = make.index(N, tokens, B) + tokens * make.integers(*range(B))[:, None]
        inputs = make.named("q k v", 1, B * N, H, D) | make.named("q_weight k_weight", width)
        inputs |= {"slots": slots.view(1, -1), **make.angles(1, B * N, D // 2)}
        store = Int8Store(1, (B, tokens, H, D), dtype, torch.device(make.device))
        store.begin_video()
        cache = dict(zip(INT8_CACHE, store.tensors(0), strict=True))
        ops.int8_write(**inputs, **cache, backend="torch")
        cache["keys"].zero_()
        cache["values"].view(torch.uint8).zero_()
        return inputs | cache

    if with_forms:
        yield Work(
            "quantise_rows", lambda make: {"x": make.uneven(B, N, width, gain=2), "gelu": True}, N * (row + width)
        )
        yield Work("residual_norm_fp8", residual, N * (3 * row + width))
        yield Work("int8_write", int8_write, N * (4 * row + 2 * width + 4 * D))
    if math.prod(chunk) == N and with_forms:
        keys = max(S, 2 * N)
        yield Work("merged_attention", merged, 2 * N * (8 * row + 4 * D) + 4 * keys * row, 8 * N * keys * width)
    yield Work("kv_write", write, 4 * N * row)
    yield Work("qk_rope_kv_write", lambda make: write(make) | rotation(make, width), N * (6 * row + 4 * D))
    yield Work("prope_kv_write", prope, N * (9 * row + 4 * D + 128))
    yield Work("project_heads", lambda make: make.named("x", B, N, H, D) | cameras(make), N * (2 * row + 64))
    yield Work("residual_norm", residual, 4 * N * row)
    yield Work("rms_norm", lambda make: make.named("x", B, N, width) | make.named("weight", width), 2 * N * row)
    yield Work("draft_update", update, N * 64 * (16 + dtype.itemsize))
    yield Work("gather_rows", lambda make: indexed(make, "x"), 2 * N * row)
    yield Work("scatter_rows", lambda make: make.named("rows", B, N, width) | indexed(make, "out"), 2 * N * row)


def linear_work(shape: Shape, N: int) -> Iterator[Work]:
    """Yield a block's GEMMs: the projection to q, k and v, an output projection, and the two of the MLP."""
    width = shape.heads * shape.head_dim
    rows = shape.batch * N
    size = shape.dtype.itemsize

    def layer(make: Maker, inputs: int, outputs: int) -> Inputs:
        x = make.uneven(shape.batch, N, inputs)
        return {"x": x, "weight": make.weight(outputs, inputs), "bias": make.normal(outputs)}

    def with_gelu(make: Maker, inputs: int, outputs: int) -> Inputs:
        usual = layer(make, inputs, outputs)
        return usual | {"x": usual["x"].flatten(0, 1), "out": make.normal(rows, outputs)}

    def in_fp8(make: Maker, inputs: int, outputs: int) -> Inputs:
        usual = layer(make, inputs, outputs)
        x, x_scales = quantise_rows_torch(usual["x"], gelu=False)
        weight, scales = quantise_rows_torch(usual["weight"], gelu=False)
        return usual | {"x": x, "x_scales": x_scales, "weight": weight, "weight_scales": scales.T}

    def work(name: str, make: Callable[..., Inputs], inputs: int, outputs: int, operand_size: int = size) -> Work:
        moved = (rows + outputs) * inputs * operand_size + rows * outputs * size
        return Work(name, partial(make, inputs=inputs, outputs=outputs), moved, 2 * rows * inputs * outputs)

    yield work("linear_gelu", with_gelu, width, shape.ffn_dim)
    yield work("scaled_linear.up", in_fp8, width, shape.ffn_dim, operand_size=1)
    for form, sizes in {"": (width, 3 * width), ".square": (width, width), ".down": (shape.ffn_dim, width)}.items():
        yield work(f"gemm{form}", layer, *sizes)
        yield work(f"scaled_linear{form}", in_fp8, *sizes, operand_size=1)


def convolution_work(shape: Shape) -> Iterator[Work]:
    """Yield the convolutions of Wan's VAE as its decoder runs them, and its attention."""
    B = shape.batch
    size = shape.dtype.itemsize

    def plane(scale: int) -> tuple[int, int]:
        height, width = (max(side // scale, 2) for side in shape.picture[2:])
        return height, width

    def work(name: str, x: tuple[int, ...], weight: tuple[int, ...], pixels: int, **options: Any) -> Work:
        def inputs(make: Maker) -> Inputs:
            channels_last = make.weight(*weight).movedim(1, -1).contiguous().movedim(-1, 1)
            return {"x": make.uneven(B, *x), "weight": channels_last, **options}

        moved = B * (math.prod(x) + pixels * weight[0]) + math.prod(weight)
        return Work(name, inputs, moved * size, 2 * B * pixels * math.prod(weight))

    for name, scale in (("conv2d", 1), ("conv2d.c192", 2), ("conv2d.c384", 4)):  # one product of Winograd's form
        channels = 96 * scale
        yield work(name, (*plane(scale), channels), (channels, channels, 3, 3), math.prod(plane(scale)))
    height, width = plane(2)
    yield work("conv2d.upsample", (height, width, 192), (384, 192, 2, 2), (height + 1) * (width + 1))
    yield work("conv3d", (3, *plane(8), 384), (384, 384, 3, 3, 3), math.prod(plane(8)))
    yield work("conv3d.time", (4, *plane(4), 384), (768, 384, 3, 1, 1), 2 * math.prod(plane(4)))
    height, width = plane(1)
    blocks = 4 * (height // 2) * (width // 4)  # of 2x4 pixels, in four frames
    yield work("conv3d.pixels", (6, height, width, 96), (24, 96, 3, 4, 6), blocks, stride=(1, 2, 4))

    pixels = math.prod(plane(8))

    def frames(make: Maker) -> Inputs:
        return make.queries(B, 1, pixels, 384) | make.named("k v", B, 1, pixels, 384)

    yield Work("frame_attention", frames, 4 * B * pixels * 384 * size, 4 * B * pixels**2 * 384)


def _refresh_work(shape: Shape) -> Work:
    """Return a refresh of four layers, with two thirds of a chunk committed, half of those at the last step."""
    L = 4
    N = shape.batch * math.prod(shape.chunk)  # packed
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
    B = shape.batch
    F, H, W = shape.chunk
    tokens = math.prod(shape.chunk)

    def drafts(make: Maker) -> Inputs:
        draft, reference = (make.uneven(B, 16, frames, 2 * H, 2 * W, dtype=F32) for frames in (F, 1))
        return {"draft": draft, "reference": reference, "radius": 1}

    def commit(make: Maker, top_k: bool = False) -> Inputs:
        scores = make.uneven(B, F, H, W, dtype=F32)
        active = make.mask(max(tokens * 3 // 4, 2), tokens, B).view_as(scores)
        ranked = references.smooth_scores(scores)[0][active].sort()[0]
        first = max(len(ranked) // 2 - 8, 0)
        below = first + int(ranked[first : first + 16].diff().argmax()) + 1  # the cut goes where rounding cannot decide
        cut = (
            {"count": (len(ranked) - below) // B}
            if top_k
            else {"threshold": float(ranked[below - 1 : below + 1].mean())}
        )
        return {"scores": scores, "active": active, **cut}

    def positions(make: Maker) -> Inputs:
        grid = torch.cartesian_prod(torch.arange(1000, 1000 + F), torch.arange(H), torch.arange(W))
        return {"positions": grid.repeat(B, 1, 1).to(make.device), "head_dim": shape.head_dim}

    def moved_keys(make: Maker) -> Inputs:
        """Make an attention sink of one chunk, which moves as a whole."""
        keys = make.caches(tokens, shape.heads, shape.head_dim, B)["k_cache"]
        return {"k": keys, **make.angles(B, 1, shape.head_dim // 2)}

    def drafted(make: Maker) -> Inputs:
        logits = make.uneven(B * shape.logits[0], *shape.logits[1:])
        ranks = torch.randint(4, (*logits.shape[:2], 1), generator=make.generator).to(make.device)
        ranked = logits.argsort(dim=2, descending=True, stable=True)
        return {"logits": logits, "draft": ranked.gather(2, ranks)[:, :-1, 0]}

    def pictures(make: Maker, names: str, vectors: str, channels: int) -> Inputs:
        return make.named(names, B, *shape.picture[1:], channels) | make.named(vectors, channels)

    def between_winograd_convolutions(make: Maker) -> Inputs:
        height, width = shape.picture[2:]
        frames = {"residual": 4, "total": 4, "history": 2, "out": 6}
        tensors = {name: make.uneven(B, count, height, width, 96) for name, count in frames.items()}
        products = list(make.uneven(6, B, height, width, 96))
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
    yield Work("spec_verify", drafted, math.prod(shape.logits) * shape.dtype.itemsize)
    yield Work("draft_scores", drafts, 256 * (tokens + H * W) + 4 * tokens)
    yield Work("smooth_scores", lambda make: make.named("scores", B, F, H, W, dtype=F32), 8 * tokens)
    yield Work("commit", commit, 10 * tokens)
    yield Work("commit_top_k", partial(commit, top_k=True), 10 * tokens)
    third = max(tokens // 3, 1)
    yield Work("compact", lambda make: {"active": make.mask(third, tokens, B).view(B, F, H, W)}, 6 * tokens)
    yield Work("rotate_keys", moved_keys, 2 * tokens * shape.heads * shape.head_dim * shape.dtype.itemsize)
    yield Work("rope_angles", positions, tokens * (24 + 4 * shape.head_dim))


def works_at(shape: Shape, rows: int, with_forms: bool, with_chunk_ops: bool) -> dict[str, Work]:
    """Return the works by name, for so many active rows of each video.

    with_forms:      add the less usual calls, and the linear layers
    with_chunk_ops:  add the ops whose work does not depend on the active rows
    """
    of_one_video = [*row_work(shape, rows, with_forms), *attention_work(shape, rows, with_forms)]
    works: list[Work] = []
    if with_forms:
        works += linear_work(shape, rows)
    if with_chunk_ops:
        of_one_video += chunk_work(shape)
        works += [_refresh_work(shape), *convolution_work(shape)]
    works += [work.times(shape.batch) for work in of_one_video]
    return {work.name: work for work in works}
