"""Generators with the interfaces of Self-Forcing's and LongLive's, in plain PyTorch. Their caches shift."""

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

    def sink_tokens(self, cache, frame_tokens):
        return self.sink_size * frame_tokens

    def evict(self, cache, sink, count):
        for name in "kv":
            cache[name][:, sink:-count] = cache[name][:, sink + count :].clone()

    def forward(self, x, turn, cache, start, frame_tokens, keeps_sink):
        q, k, v = self.projections(x, x)
        self.frame_tokens = frame_tokens
        end = start + x.shape[1]
        room = cache["k"].shape[1]
        sink = self.sink_tokens(cache, frame_tokens)
        last = int(cache["local_end_index"]) + end - int(cache["global_end_index"])
        if last > room:
            self.evict(cache, sink, last - room)
            last = room
        first = max(last - x.shape[1], sink if keeps_sink and start else 0)
        cache["k"][:, first:last] = turn(k)[:, first - last :]
        cache["v"][:, first:last] = v[:, first - last :]
        cache["global_end_index"] += end - cache["global_end_index"]  # a tensor, or as in Krea's code an int
        cache["local_end_index"] += last - cache["local_end_index"]
        return self.attend(turn(q), cache["k"][:, :last], cache["v"][:, :last])


def rotated(x, positions):
    """RoPE on x [B, N, H, D], for positions [N, 3]."""
    turns = torch.complex(*references.rope_angles(positions, x.shape[3])).to(x.device)[:, None]
    return torch.view_as_real(torch.view_as_complex(x.double().unflatten(3, (-1, 2))) * turns).flatten(3).to(x)


class Endless(Attention):
    """The sink moves along in time, so that it stays just before the oldest frame."""

    def evict(self, cache, sink, count):
        shift = torch.tensor([[count // self.frame_tokens, 0, 0]])
        cache["k"][:, :sink] = rotated(cache["k"][:, :sink], shift)
        super().evict(cache, sink, count)


class Pinning(Attention):
    """A shot's first frames, once pinned, move along until they reach the global sink, and then stay."""

    global_sink_size = 0

    def sink_tokens(self, cache, frame_tokens):
        start = int(cache.get("pinned_start", -1))
        global_sink = self.global_sink_size * frame_tokens
        if start < 0:
            return max(global_sink, self.sink_size * frame_tokens)
        return global_sink + int(cache["pinned_len"]) if start == global_sink else global_sink

    def evict(self, cache, sink, count):
        super().evict(cache, sink, count)
        if cache.get("pinned_start", -1) >= sink:
            cache["pinned_start"] -= count


class SelfForcingNetwork(nn.Module):
    block_mask = None
    caches_prompt = True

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

    def _forward_inference(self, x, t, context, kv_cache, crossattn_cache, current_start):
        return self.compute(x, t, context, kv_cache, crossattn_cache, current_start, keeps_sink=False)

    def times(self, frames):
        return frames

    def compute(self, x, t, context, kv_cache, crossattn_cache, current_start, keeps_sink):
        B, _, frames, height, width = x.shape
        frame_tokens = height * width // 4
        times = self.times(torch.arange(frames).double() + current_start // frame_tokens)
        positions = torch.cartesian_prod(times, torch.arange(height // 2).double(), torch.arange(width // 2).double())

        def turn(x):
            return rotated(x, positions)

        def norm(x, shift, scale):
            return F.layer_norm(x, x.shape[2:], eps=1e-6) * (1 + scale) + shift

        half = self.time_embedding[0].in_features // 2
        angles = t.cpu().double().expand(B, frames)[..., None] * 10000 ** (-torch.arange(half).double() / half)
        time = self.time_embedding(torch.cat([angles.cos(), angles.sin()], 2).to(x)).repeat_interleave(frame_tokens, 1)
        x = self.patch_embedding(x).flatten(2).mT
        for block, cache, text in zip(self.blocks, kv_cache, crossattn_cache, strict=True):
            if not text["is_init"]:
                text["is_init"] = self.caches_prompt
                text["k"] = self.text_embedding(F.pad(context, (0, 0, 0, 512 - context.shape[1])))
            m = (block.modulation + self.time_projection(time).unflatten(2, (6, -1))).unbind(2)
            place = cache, current_start, frame_tokens, keeps_sink
            x = x + m[2] * block.self_attn(norm(x, m[0], m[1]), turn, *place)
            x = x + block.cross_attn.attend(*block.cross_attn.projections(block.norm3(x), text["k"]))
            x = x + m[5] * block.ffn(norm(x, m[3], m[4]))
        patches = self.head.head(norm(x, *(self.head.modulation + time[:, :, None]).unbind(2)))
        patches = patches.view(B, frames, height // 2, width // 2, 2, 2, -1)
        return torch.einsum("bfhwrsc->bcfhrws", patches).reshape(B, -1, frames, height, width)


class Network(SelfForcingNetwork):
    """LongLive 1.0's network, which protects its sink when frames are written again."""

    def _forward_inference(
        self, x, t, context, kv_cache, crossattn_cache, current_start, sink_recache_after_switch=False
    ):
        return self.compute(x, t, context, kv_cache, crossattn_cache, current_start, not sink_recache_after_switch)


class ShotNetwork(SelfForcingNetwork):
    """LongLive 2.0's network. It reads the prompt at every call, and its attributes move the frames in time."""

    caches_prompt = False

    def __init__(self, model, sink, size, attention=Pinning):
        super().__init__(model, sink, size, attention)
        self.rope_temporal_offset = 0.0
        self.t_scale = 1.0
        self.use_relative_rope = False

    def times(self, frames):
        return (frames + self.rope_temporal_offset) * self.t_scale


class Generator(nn.Module):
    def __init__(self, *arguments, network=Network, **options):
        super().__init__()
        self.model = network(*arguments, **options)

    def forward(self, noisy_image_or_video, conditional_dict, timestep, **others):
        x = noisy_image_or_video
        flow = self.model(x.transpose(1, 2), t=timestep, context=conditional_dict["prompt_embeds"], **others)
        return flow.transpose(1, 2), x - flow.transpose(1, 2) * timestep.to(x)[..., None, None, None] / 1000


def new_caches(generator, batch, frames, frame_tokens):
    """The keywords `kv_cache` and `crossattn_cache` of a new video."""
    network = generator.model
    like = network.patch_embedding.weight
    shape = batch, frames * frame_tokens, network.num_heads, len(like) // network.num_heads

    def layer():
        indices = {name: torch.tensor([0]) for name in ("global_end_index", "local_end_index")}
        return {"k": like.new_zeros(shape), "v": like.new_zeros(shape), **indices}

    return {
        "kv_cache": [layer() for _ in network.blocks],
        "crossattn_cache": [{"is_init": False} for _ in network.blocks],
    }
