"""One differentiable pass over a clip: every chunk's history, and every chunk noised."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from photographs import PanScene
from scenes import Scene
from torch import Tensor

from specforce import ops
from specforce.engine.segments import to_tokens, token_positions
from specforce.models.wan.differentiable import DifferentiablePass
from specforce.models.wan.network import Wan
from specforce.pipeline.demo import HILL_WORDS, PAN_WORDS, FoldedPixels, Words


class Scenery(NamedTuple):
    """What a demo model learns to draw, and the words for it."""

    scene: type[Scene] | type[PanScene]
    words: Words


HILLS = Scenery(Scene, HILL_WORDS)
PHOTOGRAPHS = Scenery(PanScene, PAN_WORDS)
CHUNK = 3  # the window is the first chunk, the chunk before and the chunk itself


@dataclass
class Clips:
    grid: tuple[int, int]
    starts: list[int]  # each chunk's first frame
    scored: list[int]  # the chunks that have a loss
    first: str
    prompts: Tensor
    history: Tensor  # tokens [B, chunks - 1, N, 48], damaged
    targets: Tensor  # tokens [B, scored, N, 48]
    scenes: list[Scene | PanScene]


def draw_clips(
    rng: np.random.Generator,
    batch: int,
    side: int,
    chunks: int,
    jump: int = 0,
    first: str = "anywhere",
    scenery: Scenery = HILLS,
) -> Clips:
    """Draw a batch of clips. `side` counts tokens. The chunk right after a `jump` lacks its history, so it has no loss.

    In the `first` chunk the sprite is "anywhere" or "centred"; or it is anywhere, and the chunk is only "history".
    """
    starts = [0, *(jump + CHUNK * i for i in range(1, chunks))]
    only_history = {0: first == "history", 1: jump > 0}  # by chunk
    scored = [i for i in range(chunks) if not only_history.get(i)]
    scenes = [scenery.scene.random(rng, 4 * side, starts[-1] + CHUNK, first == "centred") for _ in range(batch)]
    spans = [slice(start, start + CHUNK) for start in starts]

    def tokens(pixels: list[Tensor]) -> Tensor:
        return to_tokens(FoldedPixels().encode(torch.stack(pixels))[0]).unflatten(0, (batch, -1))

    targets = tokens([scene.draw(spans[i]) for scene in scenes for i in scored])
    history = targets[:, :0]
    if chunks > 1:
        history = tokens([scene.draw_damaged(rng, span) for scene in scenes for span in spans[:-1]])
    prompts = scenery.words.encode([scene.prompt for scene in scenes])
    return Clips((side, side), starts, scored, first, prompts, history, targets, scenes)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if q.dtype == torch.float32:
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)
    # Written out, as bfloat16 products take half the time of the CPU's flash attention at these sizes.
    return ((q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1) @ v).transpose(1, 2)


def drafts(model: Wan, clips: Clips, noised: Tensor, sigmas: Tensor) -> Tensor:
    """Return the model's clean estimate of `noised`, which is shaped like `clips.targets`. `sigmas` is [B, scored]."""
    config = model.config
    batch, clean, rows, _ = clips.history.shape
    chunks = [*range(clean), *clips.scored]
    frames = torch.tensor([clips.starts[i] + f for i in chunks for f in range(CHUNK)])
    cos, sin = ops.rope_angles(token_positions(frames, clips.grid), config.head_dim)

    def attention(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        queries = q.split(rows, 1)
        keys = k.split(rows, 1)
        values = v.split(rows, 1)
        outputs = []
        for own in range(clean if layer == config.num_layers - 1 else 0, len(chunks)):
            seen = [*(sorted({0, chunks[own] - 1}) if chunks[own] else []), own]
            window = (torch.cat([parts[i] for i in seen], 1) for parts in (keys, values))
            outputs.append(_attend(queries[own], *window))
        return torch.cat(outputs, 1)

    text = [(k, v, None) for k, v in model.text_keys_and_values(clips.prompts)]

    timesteps = torch.cat([sigmas.new_zeros(batch, clean), 1000 * sigmas], 1).flatten()
    with torch.autocast("cpu", enabled=False):
        modulation = model.modulation(timesteps)
    tokens = torch.cat([clips.history, noised], 1).flatten(1, 2)
    flow, _ = model(tokens, modulation, DifferentiablePass(config, rows, cos, sin, attention, text))
    return noised - sigmas[..., None, None] * flow.view_as(noised)
