"""Every op again as a float64 formula that shares no code with it.

Each takes its op's arguments, changes none, and returns what the op returns followed by what it writes in place.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..winograd import TRANSFORMS


def active_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_len: int | Tensor | None = None,
    q_len: Tensor | None = None,
    last_key_bias: Tensor | None = None,
    softmax_scale: float | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    cache_index: Tensor | None = None,
    key_ranges: Tensor | None = None,
) -> tuple[Tensor, ...]:
    B, N, H, D = q.shape
    out = q.new_zeros(q.shape, dtype=torch.float64)
    lse = out.new_full((B, H, N), -math.inf)
    for b in range(B):
        length = kv_len[b] if isinstance(kv_len, Tensor) else kv_len
        keys = k_cache.shape[1] if length is None else int(length)
        rows = N if q_len is None else int(q_len[b])
        cache_entry = b if cache_index is None else int(cache_index[b])
        for h in range(H):
            slots = torch.arange(keys, device=q.device)
            if key_ranges is not None:
                starts, stops = key_ranges.expand(B, H, -1, 2)[b, h, :, :, None].unbind(1)
                slots = slots[((starts <= slots) & (slots < stops)).any(0)]
            k, v = (x[cache_entry, slots, h * x.shape[2] // H].double() for x in (k_cache, v_cache))
            logits = q[b, :rows, h].double() @ k.T * (1 / math.sqrt(D) if softmax_scale is None else softmax_scale)
            logits[:, slots == keys - 1] += 0 if last_key_bias is None else last_key_bias[b]
            out[b, :rows, h] = logits.softmax(1) @ v
            if return_lse:
                lse[b, h, :rows] = logits.logsumexp(1)
    return (out, lse) if return_lse else (out,)


def varlen_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, cu_seqlens_q: Tensor, kv_len: Tensor | None = None, **options: Any
) -> tuple[Tensor, ...]:
    videos = q.split(cu_seqlens_q.diff().tolist())
    padded = torch.nn.utils.rnn.pad_sequence(list(videos), batch_first=True)
    is_row = torch.arange(padded.shape[1], device=q.device) < cu_seqlens_q.diff()[:, None]
    out, *lse = active_attention(padded, k_cache, v_cache, kv_len, cu_seqlens_q.diff(), **options)
    return out[is_row], *(x.mT[is_row].T for x in lse)


def cross_attention(
    q: Tensor, q_weight: Tensor, k: Tensor, v: Tensor, kv_len: Tensor, last_key_bias: Tensor
) -> tuple[Tensor, ...]:
    (normed,) = rms_norm(q.flatten(2), q_weight)
    return active_attention(normed.view(q.shape), k, v, kv_len, last_key_bias=last_key_bias)


def segment_attention(q: Tensor, k_cache: Tensor, v_cache: Tensor, kv_len: Tensor, q_len: Tensor) -> tuple[Tensor]:
    offsets = torch.cat([q_len.new_zeros(1), q_len.cumsum(0)])
    return (varlen_attention(q[0], k_cache, v_cache, offsets, kv_len)[0][None],)


def int8_attention(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    return active_attention(q, k, v)


def int8_cached_attention(q: Tensor, cache: Any, **options: Any) -> tuple[Tensor, ...]:
    """Attend to the dequantised keys and values that the cache holds, so that their rounding is no error."""
    keys = cache.keys[0].double() * cache.key_scale[0][:, None]
    values = cache.values[0].double().unflatten(1, (-1, 4, 2, 2)).transpose(2, 3).flatten(1, 4)
    return active_attention(q, keys, values * cache.value_scale[0][:, None], **options)


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Combine partial results. Log-sum-exps must be below 700, and each row must have a key in some part."""
    masses = torch.stack([lse.double().exp() for lse in lses])
    shares = (masses / masses.sum(0)).transpose(-1, -2)[..., None]
    return (shares * torch.stack(list(outs)).double()).sum(0), masses.sum(0).log()


def masked_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, active: Tensor, out: Tensor, kv_len: Tensor | None = None
) -> tuple[Tensor]:
    return (active_attention(q, k_cache, v_cache, kv_len)[0].where(active[..., None, None], out),)


def scatter_rows(rows: Tensor, index: Tensor, out: Tensor) -> tuple[Tensor]:
    out = out.double().clone()
    for b, places in enumerate(index.long()):
        real = (places >= 0) & (places < out.shape[1])
        out[b, places[real]] = rows[b, real].double()
    return (out,)


def gather_rows(x: Tensor, index: Tensor) -> tuple[Tensor]:
    padded = torch.cat([x, x.new_zeros(len(x), 1, *x.shape[2:])], 1)  # so that -1 finds a row of zeros
    return (torch.stack([rows[places.long()] for rows, places in zip(padded, index, strict=True)]).double(),)


def kv_write(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> tuple[Tensor, ...]:
    return scatter_rows(k, slots, k_cache) + scatter_rows(v, slots, v_cache)


def qk_rope_kv_write(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_weight: Any = None, k_weight: Any = None, **write: Tensor
) -> tuple[Tensor, ...]:
    def prepare(x: Tensor, weight: Tensor | None) -> Tensor:
        if weight is not None:
            x = rms_norm(x.flatten(2).unflatten(2, (-1, len(weight))), weight)[0].reshape(x.shape)
        return _turned(x.double(), cos, sin)

    return (prepare(q, q_weight), *kv_write(prepare(k, k_weight), **write))


def merged_attention(
    k_cache: Tensor, v_cache: Tensor, clean_rows: int, clean_kv_len: Any = None, kv_len: Any = None, **rows: Tensor
) -> tuple[Tensor, ...]:
    outputs: list[Tensor] = []
    for part, live in ((slice(clean_rows), clean_kv_len), (slice(clean_rows, None), kv_len)):
        own = {name: x[:, part] for name, x in rows.items()}
        q, k_cache, v_cache = qk_rope_kv_write(**own, k_cache=k_cache, v_cache=v_cache)
        outputs += active_attention(q, k_cache, v_cache, live)
    return torch.cat(outputs, 1), k_cache, v_cache


def rotate_keys(k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor]:
    return (_turned(k.double(), cos, sin),)


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x[..., 0::2], x[..., 1::2]
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def kv_refresh(
    k_cache: Tensor,
    v_cache: Tensor,
    saved: Tensor,
    index: Tensor,
    is_new: Tensor,
    slots: Tensor,
    cos: Tensor,
    sin: Tensor,
    features: Tensor,
    down: Tensor,
    up: Tensor,
) -> tuple[Tensor, ...]:
    keys, values, kept = (x.to(torch.float64, copy=True) for x in (k_cache, v_cache, saved))
    tokens = [n for n in index.tolist() if 0 <= n < len(slots) and 0 <= int(slots[n]) < keys.shape[1]]
    new = [n for n in tokens if is_new[n]]
    unturned = _turned(keys[:, slots[new]], cos[new], -sin[new])
    kept[:, new] = torch.cat([unturned.flatten(2), values[:, slots[new]].flatten(2)], 2)
    for layer, stale in enumerate(kept[:, tokens]):
        fresh = stale + torch.cat([stale, features[tokens].double()], 1) @ down[layer].double() @ up[layer].double()
        k, v = fresh.unflatten(1, (2, *keys.shape[2:])).unbind(1)
        keys[layer, slots[tokens]] = _turned(k, cos[tokens], sin[tokens])
        values[layer, slots[tokens]] = v
    return keys, values, kept


def project_heads(x: Tensor, matrices: Tensor) -> tuple[Tensor]:
    return (torch.einsum("bnij,bnhgj->bnhgi", matrices.double(), x.double().unflatten(3, (-1, 4))).flatten(3),)


def prope_kv_write(
    v: Tensor, cos: Tensor, sin: Tensor, matrices: Tensor, inverses: Tensor, **rest: Tensor
) -> tuple[Tensor, ...]:
    q, k = (rms_norm(rest.pop(name), rest.pop(f"{name}_weight"))[0] for name in "qk")
    queries = torch.cat([_turned(q, cos, sin), *project_heads(q, matrices.mT)], 2)
    keys = torch.cat([_turned(k, cos, sin), *project_heads(k, inverses)], 2)
    values = torch.cat([v.double(), *project_heads(v, inverses)], 2)
    return queries, *kv_write(keys, values, **rest)


def rope_angles(
    positions: Tensor, head_dim: int, base: float = 10000, split: tuple[int, ...] | None = None
) -> tuple[Tensor, Tensor]:
    widths = split or (head_dim - 4 * (head_dim // 6), 2 * (head_dim // 6), 2 * (head_dim // 6))
    angles = [
        positions[..., axis].double() * base ** (-2 * pair / width)
        for axis, width in enumerate(widths)
        for pair in range(width // 2)
    ]
    return torch.stack(angles, -1).cos(), torch.stack(angles, -1).sin()


def rms_norm(x: Tensor, weight: Tensor) -> tuple[Tensor]:
    x = x.double()
    return (x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weight,)


def residual_norm(
    x: Tensor, update: Tensor | None, gate: Tensor | None, weight: Tensor, bias: Tensor, segments: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    def of_rows(table: Tensor) -> Tensor:
        return (table if table.ndim == 1 or segments is None else table[segments.long()]).double()

    total = x.double()
    if update is not None:
        total = total + update.double() * (1 if gate is None else of_rows(gate))
    centred = total - total.mean(-1, keepdim=True)
    return total, centred / (centred.square().mean(-1, keepdim=True) + 1e-6).sqrt() * of_rows(weight) + of_rows(bias)


def quantise_rows(x: Tensor, gelu: bool = False) -> tuple[Tensor, Tensor]:
    x = torch.nn.functional.gelu(x.double(), approximate="tanh") if gelu else x.double()
    scales = x.abs().amax(2, keepdim=True) / 448
    return x / scales, scales


def residual_norm_fp8(**arguments: Tensor) -> tuple[Tensor, ...]:
    total, normed = residual_norm(**arguments)
    return total, *quantise_rows(normed)


def scaled_linear(x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor) -> tuple[Tensor]:
    return ((x.double() * x_scales) @ (weight.double().T * weight_scales) + bias,)


def gemm(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor]:
    return (x.double() @ weight.double().T + bias,)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor, out: Tensor) -> tuple[Tensor]:
    (y,) = gemm(x, weight, bias)
    return (y * (1 + (math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)).tanh()) / 2,)


def conv3d(x: Tensor, weight: Tensor, stride: tuple[int, int, int] = (1, 1, 1)) -> tuple[Tensor]:
    """Convolve with one matmul for each tap of the filter."""
    border = int(weight.shape[3] > 1)
    windows = torch.nn.functional.pad(x.double(), (0, 0, border, border, border, border))
    for axis, (taps, step) in enumerate(zip(weight.shape[2:], stride, strict=True), 1):
        windows = windows.unfold(axis, taps, step)
    out = windows.new_zeros((*windows.shape[:4], len(weight)))
    for t, h, w in itertools.product(*map(range, weight.shape[2:])):
        out += windows[..., t, h, w] @ weight[..., t, h, w].double().T
    return (out,)


def conv2d(x: Tensor, weight: Tensor) -> tuple[Tensor]:
    return (conv3d(x[:, None], weight[:, :, None])[0][:, 0],)


def frame_attention(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor]:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return (active_attention(q, k, v)[0].transpose(1, 2),)


def int8_write(
    keys: Tensor, values: Tensor, scales: Tensor, extremes: Tensor, counts: Tensor, **rows: Tensor
) -> tuple[Tensor, ...]:
    """Return q, and the codes before they are rounded. The cache must be empty, with scales that fit the rows."""
    B, S, H, D = keys.shape
    empty = keys.new_full((1, B * S, H, D), math.nan, dtype=torch.float64)
    q, k, v = qk_rope_kv_write(**rows, k_cache=empty, v_cache=empty)
    mean, key_scale, value_scale = scales.double()[:, :, None]
    key_codes = ((k.view(keys.shape) - mean) / key_scale).nan_to_num()
    value_codes = (v.view(keys.shape) / value_scale).nan_to_num()
    value_codes = torch.nn.functional.pad(value_codes, (0, 0, 0, 0, 0, values.shape[1] - S))
    return q, key_codes, value_codes.unflatten(1, (-1, 2, 4, 2)).transpose(2, 3).flatten(1, 4)


def draft_update(
    x: Tensor, draft: Tensor, flow: Tensor, index: Tensor, sigma: float, noise: Tensor, next_sigma: float
) -> tuple[Tensor, ...]:
    clean = gather_rows(x, index)[0] - sigma * flow.double()
    noised = (1 - next_sigma) * clean + next_sigma * gather_rows(noise, index)[0]
    return scatter_rows(noised, index, x) + scatter_rows(clean, index, draft)


def draft_scores(draft: Tensor, reference: Tensor, radius: int = 0, patch: int = 2) -> tuple[Tensor]:
    draft, reference = (x.double().unflatten(4, (-1, patch)).unflatten(3, (-1, patch)) for x in (draft, reference))
    B, _, F, H, _, W, _ = draft.shape
    out = draft.new_empty((B, F, H, W))
    for y in range(H):
        for x in range(W):
            near = reference[:, :, :, max(y - radius, 0) : y + radius + 1, :, max(x - radius, 0) : x + radius + 1]
            gaps = draft[:, :, :, y : y + 1, :, x : x + 1] - near
            out[:, :, y, x] = gaps.square().mean((1, 4, 6)).sqrt().amin((2, 3))
    return (out / draft.flatten(1).std(1).clamp_min(1e-6)[:, None, None, None],)


def smooth_scores(scores: Tensor) -> tuple[Tensor]:
    """Smooth finite scores by matrix products, which would spread a NaN everywhere."""

    def spatial(n: int) -> Tensor:
        bounce = [*range(n), *range(n - 2, 0, -1)]
        matrix = torch.zeros(n, n, dtype=torch.float64)
        for i in range(n):
            for d in range(-4, 5):
                matrix[i, bounce[(i + d) % len(bounce)]] += math.exp(-d * d / 2)
        return matrix

    frames = torch.arange(scores.shape[1], dtype=torch.float64)
    temporal = torch.exp(-((frames - frames[:, None]) ** 2) / 2).triu()
    matrices = [(m / m.sum(1, keepdim=True)).to(scores.device) for m in (temporal, *map(spatial, scores.shape[2:]))]
    return (torch.einsum("bfyx,gf,hy,wx->bghw", scores.double(), *matrices),)


def commit(scores: Tensor, active: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    return _listed(active & (smooth_scores(scores)[0] > threshold))


def commit_top_k(scores: Tensor, active: Tensor, count: int | Tensor) -> tuple[Tensor, Tensor, Tensor]:
    smoothed = smooth_scores(scores)[0].flatten(1).tolist()
    kept = torch.zeros_like(active).flatten(1)
    for b, is_active in enumerate(active.flatten(1).tolist()):
        order = sorted(range(len(is_active)), key=lambda token: (not is_active[token], -smoothed[b][token]))
        kept[b, order[: count if isinstance(count, int) else int(count[b])]] = True
    return _listed(kept.view(active.shape))


def compact(active: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _listed(active)


def _listed(kept: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    index = torch.full_like(kept.flatten(1), -1, dtype=torch.int32)
    for places, video in zip(index, kept.flatten(1), strict=True):
        places[: int(video.sum())] = video.nonzero()[:, 0]
    return kept, index, kept.flatten(1).sum(1, dtype=torch.int32)


def norm_silu(x: Tensor, bias: Tensor, gain: Tensor, residual: Tensor, **_: Tensor) -> tuple[Tensor, Tensor]:
    total = x.double() + bias + residual
    normed = total / total.square().mean(4, keepdim=True).sqrt() * gain
    return normed * normed.sigmoid(), total


def causal_norm_silu(
    inputs: list[Tensor], bias: Tensor, gain: Tensor, residual: Tensor, history: Tensor, **_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Turn one Winograd convolution's products into the next one's planes."""
    transforms = TRANSFORMS[len(inputs) - 2]
    of_input = bias.new_tensor(transforms.input, dtype=torch.float64)
    of_output = bias.new_tensor(transforms.output, dtype=torch.float64)
    x = torch.einsum("tp,pbhwc->bthwc", of_output, torch.stack(inputs).double())
    activated, total = norm_silu(x, bias, gain, residual)
    frames = torch.cat([history.double(), activated], 1)
    return torch.einsum("pt,bthwc->bphwc", of_input, frames), total, frames[:, -2:]


def clamp_pixels(x: Tensor, bias: Tensor, out: Tensor) -> tuple[Tensor]:
    return ((x.double() + bias).clamp(-1, 1),)


def spec_verify(logits: Tensor, draft: Tensor, beta: int = 3, tau: float = 1.0) -> tuple[Tensor, Tensor]:
    """Verify as the paper words it: sort, and compare log-probabilities."""
    results = []
    for rows, tokens in zip(logits.double(), draft.tolist(), strict=True):
        for kept, (row, token) in enumerate(zip(rows, [*tokens, None], strict=True)):
            order = row.argsort(descending=True, stable=True)[:beta].tolist()
            chances = row.log_softmax(0)
            if token not in order or chances[order[0]] - chances[token] > tau + 1e-12:
                results.append((kept, order[0]))
                break
    kept_counts, following = torch.tensor(results, dtype=torch.int64, device=logits.device).view(-1, 2).unbind(1)
    return kept_counts, following
