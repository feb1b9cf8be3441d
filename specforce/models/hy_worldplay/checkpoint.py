"""HY-WorldPlay's checkpoint: the mapping of its tensors to the modules, and its config from shapes and config.json."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...utils.files import read_json
from ..loading.sources import check_settings
from .config import WorldPlayConfig
from .network import BlockWeights, NumberEmbedder, WorldPlay

CAMERA_OUT = "img_attn_prope_proj"
SIZES = {  # each size of the config, as a tensor and an axis of it
    "dim": ("img_in.proj.weight", 0),
    "head_dim": ("double_blocks.0.img_attn_q_norm.weight", 0),
    "ffn_dim": ("double_blocks.0.img_mlp.fc1.weight", 0),
    "out_dim": ("final_layer.linear.weight", 0),
    "words_dim": ("txt_in.input_embedder.weight", 1),
    "glyph_dim": ("byt5_in.fc1.weight", 1),
    "glyph_hidden_dim": ("byt5_in.fc1.weight", 0),
    "vision_dim": ("vision_in.proj.1.weight", 1),
}
ROPE = {"rope_dim_list": "rope_split", "rope_theta": "rope_base"}  # the only settings that the shapes do not tell
FIXED = {  # the settings that are supported, with their only allowed values
    "patch_size": [1, 1, 1],
    "concat_condition": True,
    "is_reshape_temporal_channels": False,
    "mlp_act_type": "gelu_tanh",
    "mm_single_blocks_depth": 0,
    "qkv_bias": True,
    "qk_norm": True,
    "qk_norm_type": "rms",
    "guidance_embed": False,
    "use_meanflow": False,
    "text_projection": "single_refiner",
    "use_attention_mask": True,
    "text_pool_type": None,
    "glyph_byT5_v2": True,
    "vision_projection": "linear",
    "use_cond_type_embedding": True,
}
WITHOUT_EFFECT = ("ideal_resolution", "ideal_task", "attn_mode", "attn_param", "text_states_dim_2")


@contextmanager
def checkpoint_views(model: WorldPlay) -> Iterator[dict[str, Tensor]]:
    """Yield views of the model's weights under the published names and shapes. Writing to a view loads it.

    A block's two output layers are fused here. So the second's bias starts as zeros, and is added to the first's on
    exit.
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


def _whole_layers(model: WorldPlay) -> dict[str, Any]:
    prefix = model.prefix
    layers: dict[str, Any] = {
        "img_in.proj": model.patch_in,
        "final_layer.linear": model.patch_out,
        "final_layer.adaLN_modulation.1": model.head_modulation,
        **_embedder("time_in", model.time),
        **_embedder("action_in", model.action),
        **{f"vision_in.proj.{i}": prefix.vision[i] for i in (0, 1, 3, 4)},
        **{f"byt5_in.{name}": prefix.glyphs[i] for name, i in {"layernorm": 0, "fc1": 1, "fc2": 3, "fc3": 5}.items()},
        "txt_in.input_embedder": prefix.words.embed,
        **_embedder("txt_in.t_embedder", prefix.words.time),
        "txt_in.c_embedder.linear_1": prefix.words.summary_in,
        "txt_in.c_embedder.linear_2": prefix.words.summary_out,
    }
    for i, refiner in enumerate(prefix.words.blocks):
        names = "adaLN_modulation.1", "norm1", "self_attn_qkv", "self_attn_proj", "norm2", "mlp.fc1", "mlp.fc2"
        for name, layer in zip(names, refiner.children(), strict=True):
            layers[f"txt_in.individual_token_refiner.blocks.{i}.{name}"] = layer
    for stream, blocks in (("img", model.blocks), ("txt", prefix.blocks)):
        for i, block in enumerate(blocks):
            name = f"double_blocks.{i}.{stream}"
            layers[f"{name}_mod.linear"] = block.modulation
            layers[f"{name}_mlp.fc1"] = block.ffn_in
            layers[f"{name}_mlp.fc2"] = block.ffn_out
    return layers


def _embedder(name: str, embedder: NumberEmbedder) -> dict[str, nn.Linear]:
    return {f"{name}.mlp.0": embedder.first, f"{name}.mlp.2": embedder.second}


def read_config(origin: object, shapes: dict[str, list[int]], file: Path | None) -> WorldPlayConfig:
    if not any(CAMERA_OUT in name for name in shapes):
        raise ValueError(f"{origin} is not HY-WorldPlay: like HunyuanVideo itself, its blocks lack {CAMERA_OUT}")
    if missing := [name for name, axis in SIZES.values() if len(shapes.get(name, ())) <= axis or 0 in shapes[name]]:
        raise ValueError(f"{origin} is not a whole HY-WorldPlay generator; missing: {missing[0]}")
    sizes: dict[str, Any] = {size: shapes[name][axis] for size, (name, axis) in SIZES.items()}
    head_dim = sizes.pop("head_dim")
    sizes["num_heads"] = sizes["dim"] // head_dim
    blocks = [int(match[1]) for name in shapes if (match := re.match(r"double_blocks\.(\d+)\.", name))]
    sizes["num_layers"] = 1 + max(blocks)

    entries = {} if file is None else read_json(file)
    _check_entries(file, entries, sizes)
    sizes |= {ours: entries[theirs] for theirs, ours in ROPE.items() if theirs in entries}
    if "rope_split" not in sizes and head_dim != WorldPlayConfig().head_dim:
        raise ValueError(f"{origin} has heads of {head_dim}, not 128, so it needs a config.json with rope_dim_list")
    try:
        return WorldPlayConfig(**sizes)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file or origin}: {error}") from None


def _check_entries(file: Path | None, entries: dict[str, Any], sizes: dict[str, Any]) -> None:
    from_shapes = {
        "hidden_size": sizes["dim"],
        "heads_num": sizes["num_heads"],
        "mm_double_blocks_depth": sizes["num_layers"],
        "in_channels": sizes["out_dim"],
        "out_channels": sizes["out_dim"],
        "mlp_width_ratio": sizes["ffn_dim"] / sizes["dim"],
        "text_states_dim": sizes["words_dim"],
        "vision_states_dim": sizes["vision_dim"],
    }
    for name, value in entries.items():
        if name in from_shapes and value != from_shapes[name]:
            raise ValueError(f"{file} sets {name}={value!r}, but the tensors have {from_shapes[name]}")
    fixed = {name: (value,) for name, value in FIXED.items()}
    check_settings(file, entries, fixed, {*from_shapes, *ROPE, *WITHOUT_EFFECT})
