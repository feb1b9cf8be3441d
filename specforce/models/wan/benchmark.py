"""Wan and LingBot-World in `specforce bench`: their shapes, their work, and the baseline in plain PyTorch.

The baseline is how one would write the sampler without this package: SDPA, a cache that is concatenated, 512 text
keys. It has none of the original code's float64 rotation or host reads, so it is the faster of the two.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine import FOUR_STEPS, Conditioning, Schedule, Window, draw_noise, to_latents, to_tokens, token_positions
from ...ops.kv_cache import rope_angles, rotate
from ..family import PROMPT_ROWS, Benchmark, Terms
from .network import WanConfig

SMALL = WanConfig(dim=256, ffn_dim=1472, num_heads=2, num_layers=2, text_dim=64)
Pair = tuple[Tensor, Tensor]


def terms(config: WanConfig) -> Terms:
    dim = config.dim
    return Terms(
        block=6 * dim * dim + 2 * dim * config.ffn_dim,
        embedding=4 * config.in_dim * dim,
        head=4 * config.out_dim * dim,
        text_keys=min(PROMPT_ROWS + 1, config.text_len),
    )


@torch.inference_mode()
def plain_chunks(
    model: Any,
    prompt: Tensor,
    frames: int,
    size: tuple[int, int],
    window: Window,
    conditioning: Conditioning | None = None,
    wrap: Callable[..., Any] = lambda block: block,
    schedule: Schedule = FOUR_STEPS,
) -> Iterator[Tensor]:
    config = model.config
    grid = (size[0] // 2, size[1] // 2)
    timesteps = [*schedule.timesteps, *schedule.for_chunk(0, 0).timesteps, schedule.context_timestep]
    table = model.modulation(torch.tensor(timesteps, dtype=torch.float64, device=model.device)).to(model.dtype)
    modulation = dict(zip(timesteps, table, strict=True))
    run_block = wrap(_block)
    text = model.embed_text(F.pad(prompt, (0, 0, 0, config.text_len - prompt.shape[1])))
    texts = []
    for block in model.blocks:
        k, v = block.text_kv(text).chunk(2, 2)
        texts.append((_heads(config, k, block.text_k_norm), _heads(config, v)))
    cache = [(k[:, :0], v[:, :0]) for k, v in texts]

    def forward(x: Tensor, timestep: float, is_clean: bool = False) -> Tensor:
        if scene:  # LingBot's camera branch runs in every pass, like the original's
            x = torch.cat([x.unflatten(2, (4, -1)), scene[0].unflatten(2, (4, -1))], 3).flatten(2)
            embedding = model.camera.embed(scene[1])
        x = model.patch_in(x.to(model.dtype))
        vectors = modulation[timestep].split(6)
        for i, block in enumerate(model.blocks):
            camera = model.camera.blocks[i](embedding) if scene else None
            x, k, v = run_block(config, block, x, vectors[i], angles, cache[i], texts[i], camera)
            if is_clean:
                cache[i] = extended(cache[i][0], k), extended(cache[i][1], v)
        shift, scale = vectors[-1]
        return model.patch_out(F.layer_norm(x, (config.dim,), eps=config.eps) * scale + shift)

    def extended(old: Tensor, new: Tensor) -> Tensor:
        """Append to the cache, and evict enough to leave room for the next chunk."""
        x = torch.cat([old, new], 1)
        per_frame = grid[0] * grid[1]
        excess = 0 if window.size is None else x.shape[1] - (window.size - window.chunk) * per_frame
        sink = window.sink * per_frame
        return torch.cat([x[:, :sink], x[:, sink + excess :]], 1) if excess > 0 else x

    for start in range(0, frames, window.chunk):
        chunk = range(start, start + window.chunk)
        draft = torch.zeros((), device=model.device)
        positions = token_positions(torch.arange(chunk.start, chunk.stop, device=model.device), grid)
        angles = rope_angles(positions, config.head_dim)
        inputs = () if conditioning is None else conditioning.inputs(chunk.start, chunk.stop)
        scene = [to_tokens(x).to(model.dtype).expand(len(prompt), -1, -1) for x in inputs]
        noise_sigma = 1.0
        for k, step in enumerate(schedule.for_chunk(start, 0)):
            noise = to_tokens(draw_noise(range(len(prompt)), chunk, k, (config.out_dim, *size), model.device))
            x = (1 - noise_sigma) * draft + noise_sigma * noise
            draft = x - step.sigma * forward(x, step.timestep).float()
            noise_sigma = step.next_sigma or 0
        yield to_latents(draft, grid)
        if chunk.stop < frames:
            forward(draft, schedule.context_timestep, is_clean=True)


def _block(
    config: WanConfig, block: Any, x: Tensor, modulation: Tensor, angles: Pair, cache: Pair, text: Pair, camera: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Run one block. Return the residual stream, and the chunk's own keys and values."""

    def norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        return F.layer_norm(x, (config.dim,), weight, bias, eps=config.eps)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)

    shift1, scale1, gate1, shift2, scale2, gate2 = modulation
    q, k, v = block.qkv(norm(x) * scale1 + shift1).chunk(3, 2)
    q = rotate(_heads(config, q, block.q_norm).float(), *angles).to(x.dtype)
    k = rotate(_heads(config, k, block.k_norm).float(), *angles).to(x.dtype)
    v = _heads(config, v)
    x = x + gate1 * block.out(attend(q, torch.cat([cache[0], k], 1), torch.cat([cache[1], v], 1)))
    if camera is not None:
        scale, shift = camera.chunk(2, 2)
        x = (1 + scale) * x + shift
    q = _heads(config, block.text_q(norm(x, block.norm_weight[0], block.norm_bias[0])), block.text_q_norm)
    x = x + block.text_out(attend(q, *text))
    return x + gate2 * block.ffn_out(F.gelu(block.ffn_in(norm(x) * scale2 + shift2), approximate="tanh")), k, v


def _heads(config: WanConfig, x: Tensor, weight: Tensor | None = None) -> Tensor:
    x = x if weight is None else F.rms_norm(x, (config.dim,), weight, config.eps)
    return x.unflatten(2, (config.num_heads, -1))


LARGE = WanConfig(dim=5120, ffn_dim=13824, num_heads=40, num_layers=40)
BENCHMARK = Benchmark({"small": SMALL, "1.3b": WanConfig(), "14b": LARGE}, terms, plain_chunks=plain_chunks)
