"""HY-WorldPlay in `specforce bench`: its shapes, its work, and the baseline in plain PyTorch.

The baseline has SDPA and a cache that is concatenated. Unlike the original, it computes the modulation for each frame,
not for each token, so it is the faster of the two.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine import FOUR_STEPS, Schedule, Window, draw_noise, to_latents, to_tokens, token_positions
from ...ops.kv_cache import rope_angles, rotate
from ..family import PROMPT_ROWS, Benchmark, Terms
from .config import CHUNK, WorldPlayConfig
from .memory import MEMORY_TIMESTEP, recall
from .network import WorldPlay
from .scene import PosedScene

SMALL = WorldPlayConfig(
    dim=256, ffn_dim=1024, num_heads=2, num_layers=2, words_dim=64, glyph_dim=32, glyph_hidden_dim=64, vision_dim=32
)
Cache = Sequence[Sequence[Tensor]]  # each layer's keys and values [1, S, 2H, D]


class Frames(NamedTuple):
    """The network's inputs for some frames, besides their latents."""

    image: Tensor  # [1, N, C + 1]
    actions: Tensor  # [F]
    matrices: Tensor  # [F, 2, 4, 4]
    angles: tuple[Tensor, Tensor]


def terms(config: WorldPlayConfig) -> Terms:
    return Terms(
        block=5 * config.dim**2 + 2 * config.dim * config.ffn_dim,
        embedding=config.in_dim * config.dim,
        head=config.out_dim * config.dim,
        attentions=2,
        prefix_keys=config.vision_len + 2 * PROMPT_ROWS,  # a benchmark's prompt has as many rows of glyphs as of words
        memory_pass=True,
    )


@torch.inference_mode()
def plain_chunks(
    model: WorldPlay,
    prompt: Tensor,
    frames: int,
    size: tuple[int, int] | None,
    window: Window | None,
    scene: PosedScene,
    wrap: Callable[..., Any] = lambda block: block,
    schedule: Schedule = FOUR_STEPS,
) -> Iterator[Tensor]:
    """Yield each chunk's latents, from the baseline in plain PyTorch.

    Like the original, it runs one video at a time. The scene sets the size, and the model the window.
    """
    run_block = wrap(_block)
    videos = [_video(model, run_block, own[None], frames, scene, schedule, seed) for seed, own in enumerate(prompt)]
    for chunks in zip(*videos, strict=True):
        yield torch.cat(chunks)


def _video(
    model: WorldPlay, run_block: Any, prompt: Tensor, frames: int, scene: PosedScene, schedule: Schedule, seed: int
) -> Iterator[Tensor]:
    def forward(latents: Tensor, timestep: float, frames: Frames, cache: Cache) -> tuple[Tensor, Cache]:
        """Return the flow, and these frames' keys and values. The residual stream is [F, tokens, width]."""
        count = len(frames.actions)
        modulation = model.modulation(torch.full((count,), timestep, device=model.device), frames.actions)
        modulation = modulation.to(model.dtype).split(1, 1)
        x = model.patch_in(torch.cat([latents, frames.image], 2).to(model.dtype)).view(count, -1, model.config.dim)
        own = []
        for i, block in enumerate(model.blocks):
            x, k, v = run_block(model.config, block, x, modulation[6 * i : 6 * i + 6], frames, cache[i])
            own += [(k, v)] if timestep == MEMORY_TIMESTEP else []
        return model.patch_out(_modulated(model.config, x, *modulation[-2:])).view_as(latents), own

    prefix = [
        (k.repeat(1, 1, 2, 1), v.repeat(1, 1, 2, 1))
        for k, v in model.text_keys_and_values(prompt, scene.vision.to(model.device))
    ]
    finished: list[Tensor] = []
    for start in range(0, frames, CHUNK):
        chunk = range(start, start + CHUNK)
        recalled = recall(scene, start)
        cache: Cache = prefix
        if recalled:
            latents = torch.cat([finished[frame] for frame in recalled], 1)
            _, memory = forward(latents, MEMORY_TIMESTEP, _frames(model, scene, recalled, 0), prefix)
            cache = [
                [torch.cat(pair, 1) for pair in zip(*layer, strict=True)] for layer in zip(prefix, memory, strict=True)
            ]
        own = _frames(model, scene, list(chunk), len(recalled))
        x = to_tokens(draw_noise([seed], chunk, 0, (model.config.out_dim, *scene.size), model.device), 1)
        for step in schedule.for_chunk(start, 0):
            flow, _ = forward(x, step.timestep, own, cache)
            x = x + ((step.next_sigma or 0) - step.sigma) * flow.float()
        finished += x.chunk(CHUNK, 1)
        yield to_latents(x, scene.size, 1)


def _frames(model: WorldPlay, scene: PosedScene, numbers: list[int], first_position: int) -> Frames:
    config = model.config
    images, matrices = zip(*(scene.inputs(frame, frame + 1) for frame in numbers), strict=True)
    positions = token_positions(first_position + torch.arange(len(numbers), device=model.device), scene.size)
    return Frames(
        image=to_tokens(torch.cat(images, 2).to(model.device), 1),
        actions=torch.tensor([scene.path.actions[frame] for frame in numbers], device=model.device),
        matrices=torch.cat(matrices).to(model.device),
        angles=rope_angles(positions, config.head_dim, base=config.rope_base, split=config.rope_split),
    )


def _modulated(config: WorldPlayConfig, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, (config.dim,), eps=config.eps) * scale + shift


def _block(
    config: WorldPlayConfig, block: Any, x: Tensor, modulation: Any, frames: Frames, cache: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Run one block. Return the residual stream, and these frames' keys and values."""
    count = len(frames.actions)
    matrices, inverses = frames.matrices.unbind(1)

    def turned(x: Tensor) -> Tensor:
        return rotate(x.float(), *frames.angles).to(x.dtype)

    def projected(x: Tensor, by: Tensor) -> Tensor:
        return (x.float().reshape(count, -1, 4) @ by.mT).view(x.shape).to(x.dtype)

    shift1, scale1, gate1, shift2, scale2, gate2 = modulation
    qkv = block.qkv(_modulated(config, x, shift1, scale1))
    q, k, v = qkv.view(1, -1, 3, config.num_heads, config.head_dim).unbind(2)
    q = F.rms_norm(q, (config.head_dim,), block.q_norm, config.eps)
    k = F.rms_norm(k, (config.head_dim,), block.k_norm, config.eps)
    q = torch.cat([turned(q), projected(q, matrices.mT)], 2)
    k = torch.cat([turned(k), projected(k, inverses)], 2)
    v = torch.cat([v, projected(v, inverses)], 2)
    keys, values = (torch.cat(pair, 1).transpose(1, 2) for pair in zip(cache, (k, v), strict=True))
    plain, camera = F.scaled_dot_product_attention(q.transpose(1, 2), keys, values).transpose(1, 2).chunk(2, 2)
    x = x + gate1 * block.out(torch.cat([plain, projected(camera, matrices)], 2).view(count, x.shape[1], -1))
    hidden = F.gelu(block.ffn_in(_modulated(config, x, shift2, scale2)), approximate="tanh")
    return x + gate2 * block.ffn_out(hidden), k, v


BENCHMARK = Benchmark({"hy-worldplay": WorldPlayConfig(), "small-worldplay": SMALL}, terms, 32, plain_chunks)
