"""Token-wise commitment in someone else's model: diffusers' Wan transformer, using only `specforce.ops`.

python examples/inside_diffusers.py

All that changes from step to step is in tensors. So for each count of rows, `torch.compile(fullgraph=True)` compiles
`CausalWan.step` once, and one CUDA graph serves it.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from torch import Tensor, nn

from specforce import ops

SIGMAS = (1, 15 / 16, 5 / 6, 5 / 8)


class Placement(NamedTuple):
    """Where some of a chunk's tokens are: their cache slots and RoPE angles."""

    slots: Tensor  # in the KV cache
    cos: Tensor
    sin: Tensor
    kv_len: Tensor


class Segment(NamedTuple):
    """The rows of a pass that share a timestep and a window."""

    x: Tensor
    sigma: Tensor
    placement: Placement
    count: Tensor  # each video's number of rows; the rest are padding


def gather(x: Tensor, sigma: Tensor, placement: Placement, index: Tensor, count: Tensor) -> Segment:
    """Gather the tokens `index` of a chunk, of which each video has `count`."""
    slots = ops.gather_rows(placement.slots, index, fill=-1)  # padding writes nothing
    cos = ops.gather_rows(placement.cos, index)
    sin = ops.gather_rows(placement.sin, index)
    return Segment(ops.gather_rows(x, index), sigma, Placement(slots, cos, sin, placement.kv_len), count)


class Chunk(NamedTuple):
    x: Tensor  # [B, N, 4C], the next step's input
    draft: Tensor
    scores: Tensor
    placement: Placement


class CausalWan:
    """Runs diffusers' blocks on gathered rows, with a ring cache.

    As there, a token's values run channel, row, column.
    """

    def __init__(self, model: WanTransformer3DModel, prompt: Tensor, slots: int) -> None:
        self.model = model
        self.heads = (model.config.num_attention_heads, model.config.attention_head_dim)
        self.prompt = F.pad(prompt, (0, 0, 0, 512 - prompt.shape[1]))
        self.caches = prompt.new_empty((len(model.blocks), 2, len(prompt), slots, *self.heads))

    def step(self, chunk: Chunk, rows: ops.Commit, levels: Tensor, noise: Tensor, *waiting: Segment) -> ops.Commit:
        """Update these rows of the chunk in place, and return the next step's."""
        sigma, next_sigma, threshold = levels.unbind()
        flow = self.flow(*waiting, gather(chunk.x, sigma, chunk.placement, rows.index, rows.count))
        ops.draft_update(chunk.x, chunk.draft, flow, rows.index, sigma, noise=noise, next_sigma=next_sigma)
        return ops.commit(chunk.scores, rows.active, threshold, smooth=False)

    def flow(self, *segments: Segment) -> Tensor:
        """Run one pass, in which all segments share the matmuls, and return the last segment's flow."""
        model = self.model
        x = torch.cat([segment.x for segment in segments], 1)
        rows = [segment.x.shape[1] for segment in segments]
        timesteps = 1000 * torch.stack([segment.sigma for segment in segments])
        time, shared, text, _ = model.condition_embedder(timesteps, self.prompt)
        shared = torch.cat([shared[i].expand(n, -1) for i, n in enumerate(rows)]).unflatten(1, (6, -1))
        x = F.linear(x, model.patch_embedding.weight.flatten(1), model.patch_embedding.bias)
        for block, cache in zip(model.blocks, self.caches, strict=True):
            shift1, scale1, gate1, shift2, scale2, gate2 = (block.scale_shift_table + shared).unbind(1)
            y = block.norm1(x) * (1 + scale1) + shift1
            x = x + gate1 * self.attend(block.attn1, y, cache, segments)
            x = x + block.attn2(block.norm2(x), text)
            x = x + gate2 * block.ffn(block.norm3(x) * (1 + scale2) + shift2)
        shift, scale = (model.scale_shift_table + time[-1]).unbind(1)
        x = model.norm_out(x[:, -rows[-1] :]) * (1 + scale) + shift
        return model.proj_out(x).unflatten(2, (4, -1)).transpose(2, 3).flatten(2)

    def attend(self, attention: nn.Module, x: Tensor, cache: Tensor, segments: Sequence[Segment]) -> Tensor:
        """Run self-attention on a step's rows, preceded by the previous chunk's clean rows if they are waiting."""
        q, k, v = (layer(x).unflatten(2, self.heads) for layer in (attention.to_q, attention.to_k, attention.to_v))
        slots = torch.cat([segment.placement.slots for segment in segments], 1)
        cos = torch.cat([segment.placement.cos for segment in segments], 1)
        sin = torch.cat([segment.placement.sin for segment in segments], 1)
        clean, step = segments[0], segments[-1]
        attended = ops.merged_attention(
            q, k, v, cache[0], cache[1], slots, cos, sin,
            clean_rows=x.shape[1] - step.x.shape[1],
            clean_kv_len=clean.placement.kv_len,
            kv_len=step.placement.kv_len,
            q_len=step.count,
            q_weight=attention.norm_q.weight,
            k_weight=attention.norm_k.weight,
        )  # fmt: skip
        return attention.to_out[0](attended.flatten(2))


@torch.no_grad()
def sample(
    model: WanTransformer3DModel,
    prompt: Tensor,
    noise: Tensor,
    depths: Tensor,
    chunk: int = 3,
    sink: int = 3,
    size: int = 12,
    merge: bool = True,
    bucket: int = 1,
    wrap: Callable[[Callable], Callable] = lambda step: step,
) -> Tensor:
    """Sample latents from noise [4, B, C, F, H, W]. `depths` [B, F, H/2, W/2] stand in for a verifier's scores.

    With `merge`, a chunk's clean pass waits for the next chunk's first step, and they run as one.
    Row counts are rounded up to a multiple of `bucket`, and `wrap` may compile or capture the step.
    """
    B, frames, rows, columns = depths.shape
    device = noise.device
    results = []
    waiting: list[Segment] = []
    noise = F.pixel_unshuffle(noise.transpose(2, 3), 2).movedim(3, -1)  # [4, B, F, rows, columns, 4C]
    wan = CausalWan(model, prompt, size * rows * columns)
    step = wrap(wan.step)
    levels = noise.new_tensor([SIGMAS, (*SIGMAS[1:], 0), (1, 2, 3, 4)]).T.contiguous()
    for start in range(0, frames, chunk):
        end = start + chunk
        grid = list(itertools.product(range(start, end), range(rows), range(columns)))
        positions = torch.tensor([grid] * B, device=device)
        frame, row, column = positions.unbind(2)
        ring_frame = torch.where(frame < sink, frame, sink + (frame - sink) % (size - sink))
        slots = (ring_frame * rows + row) * columns + column
        cos, sin = ops.rope_angles(positions, wan.heads[1])
        placement = Placement(slots, cos, sin, kv_len=slots.new_full((B,), min(end, size) * rows * columns))
        scores = depths[:, start:end].float().contiguous()

        fresh = noise[:, :, start:end].flatten(2, 4)
        draft = torch.empty_like(fresh[0])
        state = Chunk(fresh[0].clone(), draft, scores, placement)
        all_tokens = ops.commit(scores, torch.ones_like(scores, dtype=torch.bool), 0, smooth=False)
        remaining = all_tokens
        for number in range(4):
            most = int(remaining.count.max())  # the step's one read from the device
            if most == 0:
                break
            index = remaining.index[:, : math.ceil(most / bucket) * bucket]
            following = fresh[min(number + 1, 3)]  # after the last step, the noise has weight 0
            remaining = step(state, remaining._replace(index=index), levels[number], following, *waiting)
            waiting = []
        clean = Segment(draft, noise.new_zeros(()), placement, all_tokens.count)
        if merge:
            waiting = [clean]
        else:
            wan.flow(clean)
        results.append(draft.view(B, chunk, rows, columns, -1))
    return F.pixel_shuffle(torch.cat(results, 1).movedim(-1, 2), 2).transpose(1, 2)


if __name__ == "__main__":
    theirs = WanTransformer3DModel(num_attention_heads=2, text_dim=64, ffn_dim=256, num_layers=2)
    prompt = torch.randn(1, 9, 64)
    noise = torch.randn(4, 1, 16, 6, 8, 12)
    depths = torch.randint(1, 5, (1, 6, 4, 6))
    print(sample(theirs, prompt, noise, depths).shape)
