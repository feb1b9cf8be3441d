"""Where each tensor of a Wan checkpoint lives in our modules."""

from functools import partial

from torch import Tensor, nn

from .network import Wan


def add_linear(views: dict[str, Tensor], layer: nn.Linear, *names: str) -> None:
    """A layer that is one or several of a checkpoint's, joined."""
    for name, weight, bias in zip(names, layer.weight.chunk(len(names)), layer.bias.chunk(len(names)), strict=True):
        views[f"{name}.weight"] = weight
        views[f"{name}.bias"] = bias


def checkpoint_views(model: Wan) -> dict[str, Tensor]:
    """The model's weights under Wan's names and in Wan's shapes. They are views: writing to one loads it."""
    dim = model.config.dim
    views: dict[str, Tensor] = {}
    linear = partial(add_linear, views)
    linear(model.patch_in, "patch_embedding")
    views["patch_embedding.weight"] = model.patch_in.weight.view(dim, 1, 2, 2, -1).permute(0, 4, 1, 2, 3)
    linear(model.text_in, "text_embedding.0")
    linear(model.text_out, "text_embedding.2")
    linear(model.time_in, "time_embedding.0")
    linear(model.time_out, "time_embedding.2")
    linear(model.time_projection, "time_projection.1")
    linear(model.patch_out, "head.head")
    views["head.modulation"] = model.head_modulation[None]

    for i, block in enumerate(model.blocks):
        own, text, ffn = f"blocks.{i}.self_attn", f"blocks.{i}.cross_attn", f"blocks.{i}.ffn"
        linear(block.qkv, f"{own}.q", f"{own}.k", f"{own}.v")
        linear(block.out, f"{own}.o")
        linear(block.text_q, f"{text}.q")
        linear(block.text_kv, f"{text}.k", f"{text}.v")
        linear(block.text_out, f"{text}.o")
        linear(block.ffn_in, f"{ffn}.0")
        linear(block.ffn_out, f"{ffn}.2")
        views[f"{own}.norm_q.weight"], views[f"{own}.norm_k.weight"] = block.q_norm, block.k_norm
        views[f"{text}.norm_q.weight"], views[f"{text}.norm_k.weight"] = block.text_q_norm, block.text_k_norm
        views[f"blocks.{i}.norm3.weight"], views[f"blocks.{i}.norm3.bias"] = block.norm_weight[0], block.norm_bias[0]
        views[f"blocks.{i}.modulation"] = block.modulation[None]
    return views
