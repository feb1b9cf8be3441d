"""Where each tensor of the published checkpoint lives in our modules."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .network import WorldPlay
from .prefix import BlockWeights, NumberEmbedder

CAMERA_OUT = "img_attn_prope_proj"


@contextmanager
def checkpoint_views(model: WorldPlay) -> Iterator[dict[str, Tensor]]:
    """The model's weights under the published names and in the published shapes. Writing to one loads it.

    A block's two output layers are one here. So the second's bias starts as zeros, and joins the first's at the end.
    """
    dim = model.config.dim
    views: dict[str, Tensor] = {}
    for name, layer in _whole_layers(model).items():
        views[f"{name}.weight"] = layer.weight
        views[f"{name}.bias"] = layer.bias
    views["img_in.proj.weight"] = model.patch_in.weight.view(dim, -1, 1, 1, 1)
    views["cond_type_embedding.weight"] = model.prefix.kinds
    for i, (video, text) in enumerate(zip(model.blocks, model.prefix.blocks, strict=True)):
        views |= _attention_views(f"double_blocks.{i}.img_attn", video, dim)
        views |= _attention_views(f"double_blocks.{i}.txt_attn", text, dim)
        views[f"double_blocks.{i}.{CAMERA_OUT}.weight"] = video.out.weight[:, dim:]
        views[f"double_blocks.{i}.{CAMERA_OUT}.bias"] = torch.zeros_like(video.out.bias)
    yield views
    for i, video in enumerate(model.blocks):
        video.out.bias.add_(views[f"double_blocks.{i}.{CAMERA_OUT}.bias"])


def _attention_views(name: str, block: BlockWeights, dim: int) -> dict[str, Tensor]:
    views = {
        f"{name}_q_norm.weight": block.q_norm,
        f"{name}_k_norm.weight": block.k_norm,
        f"{name}_proj.weight": block.out.weight[:, :dim],
        f"{name}_proj.bias": block.out.bias,
    }
    for part, weight, bias in zip("qkv", block.qkv.weight.chunk(3), block.qkv.bias.chunk(3), strict=True):
        views[f"{name}_{part}.weight"] = weight
        views[f"{name}_{part}.bias"] = bias
    return views


def _whole_layers(model: WorldPlay) -> dict[str, nn.Linear | nn.LayerNorm]:
    prefix = model.prefix
    layers: dict[str, nn.Linear | nn.LayerNorm] = {
        "img_in.proj": model.patch_in,
        "final_layer.linear": model.patch_out,
        "final_layer.adaLN_modulation.1": model.head_modulation,
        **_embedder("time_in", model.time),
        **_embedder("action_in", model.action),
        "vision_in.proj.0": prefix.vision.first_norm,
        "vision_in.proj.1": prefix.vision.first,
        "vision_in.proj.3": prefix.vision.second,
        "vision_in.proj.4": prefix.vision.second_norm,
        "byt5_in.layernorm": prefix.glyphs.norm,
        "byt5_in.fc1": prefix.glyphs.first,
        "byt5_in.fc2": prefix.glyphs.second,
        "byt5_in.fc3": prefix.glyphs.third,
        "txt_in.input_embedder": prefix.words.embed,
        **_embedder("txt_in.t_embedder", prefix.words.time),
        "txt_in.c_embedder.linear_1": prefix.words.summary_in,
        "txt_in.c_embedder.linear_2": prefix.words.summary_out,
    }
    for i, refiner in enumerate(prefix.words.blocks):
        name = f"txt_in.individual_token_refiner.blocks.{i}"
        layers[f"{name}.adaLN_modulation.1"] = refiner.gates
        layers[f"{name}.norm1"] = refiner.first_norm
        layers[f"{name}.self_attn_qkv"] = refiner.qkv
        layers[f"{name}.self_attn_proj"] = refiner.out
        layers[f"{name}.norm2"] = refiner.second_norm
        layers[f"{name}.mlp.fc1"] = refiner.ffn_in
        layers[f"{name}.mlp.fc2"] = refiner.ffn_out
    for stream, blocks in (("img", model.blocks), ("txt", prefix.blocks)):
        for i, block in enumerate(blocks):
            name = f"double_blocks.{i}.{stream}"
            layers[f"{name}_mod.linear"] = block.modulation
            layers[f"{name}_mlp.fc1"] = block.ffn_in
            layers[f"{name}_mlp.fc2"] = block.ffn_out
    return layers


def _embedder(name: str, embedder: NumberEmbedder) -> dict[str, nn.Linear]:
    return {f"{name}.mlp.0": embedder.first, f"{name}.mlp.2": embedder.second}
