"""A generator with the interface of Self-Forcing's, in plain PyTorch, whose cache shifts as frames leave it."""

import torch
import torch.nn.functional as F
from support import checkpoint_of
from torch import nn

from specforce.ops.testing import references


class Attention(nn.Module):
    def __init__(self, config, sink=0, size=-1):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(config.dim, config.dim) for _ in range(4))
        self.norm_q, self.norm_k = (nn.RMSNorm(config.dim, 1e-6) for _ in range(2))
        self.sink_size, self.local_attn_size, self.max_attention_size = sink, size, 32760
        self.heads = config.num_heads

    def projections(self, x, source):
        q, k, v = self.to_qkv(x).chunk(3, 2) if hasattr(self, "to_qkv") else (self.q(x), self.k(source), self.v(source))
        return [each.unflatten(2, (self.heads, -1)) for each in (self.norm_q(q), self.norm_k(k), v)]

    def attend(self, q, k, v):
        return self.o(
            F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2).flatten(2)
        )

    def evict(self, cache, sink, count):
        for name in "kv":
            cache[name][:, sink:-count] = cache[name][:, sink + count :].clone()

    def forward(self, x, turn, cache, start, frame_tokens, keeps_sink):
        q, k, v = self.projections(x, x)
        end, room, sink = start + x.shape[1], cache["k"].shape[1], self.sink_size * frame_tokens
        if end > max(room, cache["global_end_index"]):
            self.evict(cache, sink, end - max(room, int(cache["global_end_index"])))
        last = min(end, room)
        first = max(last - x.shape[1], sink if keeps_sink and start else 0)
        cache["k"][:, first:last], cache["v"][:, first:last] = turn(k)[:, first - last :], v[:, first - last :]
        cache["global_end_index"] += end - cache["global_end_index"]
        return self.attend(turn(q), cache["k"][:, :last], cache["v"][:, :last])


class Network(nn.Module):
    block_mask = None

    def __init__(self, model, sink=0, size=-1, attention=Attention):
        super().__init__()
        config = model.config
        dim = config.dim
        self.num_heads, self.text_len, self.eps = config.num_heads, config.text_len, config.eps

        def mlp(inputs, hidden, activation):
            return nn.Sequential(nn.Linear(inputs, hidden), activation, nn.Linear(hidden, dim))

        self.patch_embedding = nn.Conv3d(config.in_dim, dim, (1, 2, 2), (1, 2, 2))
        self.text_embedding = mlp(config.text_dim, dim, nn.GELU("tanh"))
        self.time_embedding = mlp(config.freq_dim, dim, nn.SiLU())
        self.time_projection = nn.Sequential(nn.SiLU(), nn.Linear(dim, 6 * dim))
        self.blocks = nn.ModuleList(nn.Module() for _ in range(config.num_layers))
        for block in self.blocks:
            block.self_attn, block.cross_attn = attention(config, sink, size), Attention(config)
            block.ffn, block.norm3 = mlp(dim, config.ffn_dim, nn.GELU("tanh")), nn.LayerNorm(dim, 1e-6)
            block.modulation = nn.Parameter(torch.empty(1, 6, dim))
        self.head = nn.Module()
        self.head.head, self.head.modulation = nn.Linear(dim, 4 * config.out_dim), nn.Parameter(torch.empty(1, 2, dim))
        self.load_state_dict(checkpoint_of(model))
        self.to(model.device).requires_grad_(False)

    def forward(self, x, **arguments):
        return self._forward_inference(x, **arguments)

    def _forward_inference(
        self, x, t, context, kv_cache, crossattn_cache, current_start, sink_recache_after_switch=False
    ):
        B, _, frames, height, width = x.shape
        frame_tokens = height * width // 4
        axes = torch.arange(frames) + current_start // frame_tokens, torch.arange(height // 2), torch.arange(width // 2)
        head_dim = self.patch_embedding.out_channels // self.num_heads
        turns = torch.complex(*references.rope_angles(torch.cartesian_prod(*axes), head_dim)).to(x.device)[:, None]

        def turn(x):
            return torch.view_as_real(torch.view_as_complex(x.double().unflatten(3, (-1, 2))) * turns).flatten(3).to(x)

        def norm(x, shift, scale):
            return F.layer_norm(x, x.shape[2:], eps=1e-6) * (1 + scale) + shift

        half = self.time_embedding[0].in_features // 2
        angles = float(t.max()) * 10000 ** (-torch.arange(half).double() / half)
        time = self.time_embedding(torch.cat([angles.cos(), angles.sin()]).to(x))
        x = self.patch_embedding(x).flatten(2).mT
        for block, cache, text in zip(self.blocks, kv_cache, crossattn_cache, strict=True):
            if not text["is_init"]:
                text |= {"is_init": True, "k": self.text_embedding(F.pad(context, (0, 0, 0, 512 - context.shape[1])))}
            m = block.modulation[0] + self.time_projection(time).view(6, -1)
            place = cache, current_start, frame_tokens, not sink_recache_after_switch
            x = x + m[2] * block.self_attn(norm(x, m[0], m[1]), turn, *place)
            x = x + block.cross_attn.attend(*block.cross_attn.projections(block.norm3(x), text["k"]))
            x = x + m[5] * block.ffn(norm(x, m[3], m[4]))
        patches = self.head.head(norm(x, *(self.head.modulation[0] + time)))
        patches = patches.view(B, frames, height // 2, width // 2, 2, 2, -1)
        return torch.einsum("bfhwrsc->bcfhrws", patches).reshape(B, -1, frames, height, width)


class Generator(nn.Module):
    def __init__(self, *arguments, **options):
        super().__init__()
        self.model = Network(*arguments, **options)

    def forward(self, noisy_image_or_video, conditional_dict, timestep, **others):
        x = noisy_image_or_video
        flow = self.model(x.transpose(1, 2), t=timestep, context=conditional_dict["prompt_embeds"], **others)
        return flow.transpose(1, 2), x - flow.transpose(1, 2) * timestep.max() / 1000
