"""specforce's attention kernels inside diffusers' Wan transformer."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from .. import ops
from ..ops.attention.registry import find_kernel
from ..ops.kv_cache import rotate

TEXT_ROWS = 512  # in `encoder_hidden_states`, any image tokens come before these
KNOWN_LAYERS = ("WanAttention", "SkyReelsV2Attention")  # the second is a copy of the first
ONE_RANK = "WanAttnProcessor attends on one rank, so it takes no context parallelism"


class WanAttnProcessor:
    """An attention processor that runs specforce's kernels. Pass it to a Wan transformer's `set_attn_processor`.

    `attention` names the self-attention kernel, as in `generate`.
    """

    def __init__(self, attention: str = "auto") -> None:
        self.attention = attention if attention == "auto" else find_kernel(attention, "attention").name

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        if not any(kind.__name__ in KNOWN_LAYERS for kind in type(attn).__mro__):
            cure = "give set_attn_processor a dict that leaves that layer its own processor"
            raise ValueError(f"WanAttnProcessor serves {KNOWN_LAYERS[0]}; got {type(attn).__name__}: {cure}")
        if rotary_emb is not None and _is_shard(rotary_emb[0]):
            raise ValueError(ONE_RANK)
        if attention_mask is not None:
            raise ValueError("WanAttnProcessor takes no attention_mask")

        def project(x: Tensor, fused: str, *separate: str) -> list[Tensor]:
            if attn.fused_projections and fused:
                return list(getattr(attn, fused)(x).chunk(len(separate), -1))
            return [getattr(attn, name)(x) for name in separate]

        def heads(*tensors: Tensor) -> list[Tensor]:
            return [x.unflatten(2, (attn.heads, -1)).to(tensors[-1].dtype) for x in tensors]

        if encoder_hidden_states is None:
            q, k, v = project(hidden_states, "to_qkv", "to_q", "to_k", "to_v")
            q, k, v = heads(attn.norm_q(q), attn.norm_k(k), v)
            if rotary_emb is not None:
                cos, sin = (table[:, :, 0, ::2].float() for table in rotary_emb)
                q, k = (rotate(x.float(), cos, sin).to(v.dtype) for x in (q, k))
            is_int8 = self.attention == "int8"
            out = ops.int8_attention(q, k, v) if is_int8 else ops.active_attention(q, k, v, backend=self.attention)
        else:
            q = attn.norm_q(attn.to_q(hidden_states))
            image_rows = 0 if attn.add_k_proj is None else encoder_hidden_states.shape[1] - TEXT_ROWS
            k, v = project(encoder_hidden_states[:, image_rows:], "to_kv", "to_k", "to_v")
            out = ops.active_attention(*heads(q, attn.norm_k(k), v))
            if image_rows:
                k, v = project(encoder_hidden_states[:, :image_rows], "to_added_kv", "add_k_proj", "add_v_proj")
                out = out + ops.active_attention(*heads(q, attn.norm_added_k(k), v))
        return attn.to_out[1](attn.to_out[0](out.flatten(2)))

    @property
    def _parallel_config(self) -> None:
        """Always None. diffusers sets it to split a video among ranks, whose keys this processor would not gather."""

    @_parallel_config.setter
    def _parallel_config(self, config: object) -> None:
        raise ValueError(ONE_RANK)


def _is_shard(table: Tensor) -> bool:
    """Whether a RoPE table is one rank's part of a larger one.

    A processor that is set after `enable_parallelism` is never told of it, and this is the only trace that it sees.
    """
    has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return has_ranks and table.untyped_storage().nbytes() > table.nbytes
