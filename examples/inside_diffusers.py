"""Token-wise commitment in someone else's model: diffusers' Wan transformer, with nothing of ours but `ops`.

python examples/inside_diffusers.py
"""

import itertools

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from torch import Tensor

from specforce import ops

SIGMAS = (1, 15 / 16, 5 / 6, 5 / 8)


class CausalWan:
    """Their blocks on gathered rows, and a ring cache. A token's values run channel, row, column, as they embed it."""

    def __init__(self, model: WanTransformer3DModel, prompt: Tensor, slots: int) -> None:
        self.model, self.heads = model, (model.config.num_attention_heads, model.config.attention_head_dim)
        self.prompt = F.pad(prompt, (0, 0, 0, 512 - prompt.shape[1]))
        self.caches = prompt.new_empty((len(model.blocks), 2, len(prompt), slots, *self.heads))

    def flow(
        self, x: Tensor, sigma: float, place: tuple[Tensor, ...], live: int, index: Tensor, count: Tensor
    ) -> Tensor:
        """The flow of tokens `index`, of which each video has `count`. `place` has all tokens' slots and angles."""
        model, slots = self.model, ops.gather_rows(place[0], index, fill=-1)  # padding writes nothing
        x, cos, sin = (ops.gather_rows(rows, index) for rows in (x, *place[1:]))
        time, shared, text, _ = model.condition_embedder(x.new_full((len(x),), 1000 * sigma), self.prompt)
        x = F.linear(x, model.patch_embedding.weight.flatten(1), model.patch_embedding.bias)
        for block, (keys, values) in zip(model.blocks, self.caches, strict=True):
            shift1, scale1, gate1, shift2, scale2, gate2 = (
                block.scale_shift_table + shared.unflatten(1, (6, -1))
            ).split(1, 1)
            own, y = block.attn1, block.norm1(x) * (1 + scale1) + shift1
            q, k, v = (linear(y).unflatten(2, self.heads) for linear in (own.to_q, own.to_k, own.to_v))
            q = ops.qk_rope_kv_write(
                q, k, v, keys, values, slots, cos, sin, q_weight=own.norm_q.weight, k_weight=own.norm_k.weight
            )
            x = x + gate1 * own.to_out[0](ops.active_attention(q, keys, values, live, q_len=count).flatten(2))
            x = x + block.attn2(block.norm2(x), text)
            x = x + gate2 * block.ffn(block.norm3(x) * (1 + scale2) + shift2)
        shift, scale = (model.scale_shift_table + time[:, None]).split(1, 1)
        return model.proj_out(model.norm_out(x) * (1 + scale) + shift).unflatten(2, (4, -1)).transpose(2, 3).flatten(2)


@torch.no_grad()
def sample(
    model: WanTransformer3DModel,
    prompt: Tensor,
    noise: Tensor,
    depths: Tensor,
    chunk: int = 3,
    sink: int = 3,
    size: int = 12,
) -> Tensor:
    """Latents from noise [4, B, C, F, H, W]. `depths` [B, F, H/2, W/2] stand in for a verifier's scores."""
    (B, frames, rows, columns), device, results = depths.shape, noise.device, []
    noise = F.pixel_unshuffle(noise.transpose(2, 3), 2).movedim(3, -1)  # [4, B, F, rows, columns, 4C]
    wan = CausalWan(model, prompt, size * rows * columns)
    for start in range(0, frames, chunk):
        own, live = slice(start, start + chunk), min(start + chunk, size) * rows * columns
        positions = torch.tensor(
            [list(itertools.product(range(start, own.stop), range(rows), range(columns)))] * B, device=device
        )
        frame, row, column = positions.unbind(2)
        slots = (
            torch.where(frame < sink, frame, sink + (frame - sink) % (size - sink)) * rows + row
        ) * columns + column
        place, scores = (slots, *ops.rope_angles(positions, wan.heads[1])), depths[:, own].float()

        fresh = noise[:, :, own].flatten(2, 4)
        x, draft = fresh[0].clone(), torch.empty_like(fresh[0])
        left = everything = ops.commit(scores, torch.ones_like(scores, dtype=torch.bool), 0, smooth=False)
        for step, sigma in enumerate(SIGMAS, 1):
            if not (most := int(left.count.max())):  # the step's one read from the device
                break
            index, again = left.index[:, :most], {"noise": fresh[step], "next_sigma": SIGMAS[step]} if step < 4 else {}
            ops.draft_update(x, draft, wan.flow(x, sigma, place, live, index, left.count), index, sigma, **again)
            left = ops.commit(scores, left.active, step, smooth=False)
        wan.flow(draft, 0, place, live, everything.index, everything.count)  # the clean pass
        results.append(draft.view(B, chunk, rows, columns, -1))
    return F.pixel_shuffle(torch.cat(results, 1).movedim(-1, 2), 2).transpose(1, 2)


if __name__ == "__main__":
    theirs = WanTransformer3DModel(num_attention_heads=2, text_dim=64, ffn_dim=256, num_layers=2)
    print(
        sample(theirs, torch.randn(1, 9, 64), torch.randn(4, 1, 16, 6, 8, 12), torch.randint(1, 5, (1, 6, 4, 6))).shape
    )
