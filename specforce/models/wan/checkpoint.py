"""Wan's checkpoints: the config, from shapes and a config.json, and the mapping of tensors to the modules."""

import re
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ...ops.checks import check_int
from ...utils.files import read_json
from ..loading.sources import Weights, check_settings
from .network import Wan, WanConfig

HEAD_DIM = 128  # in every published model
SIZES = {  # each size of the config, as a tensor and an axis of it
    "dim": ("patch_embedding.weight", 0),
    "in_dim": ("patch_embedding.weight", 1),
    "ffn_dim": ("blocks.0.ffn.0.weight", 0),
    "freq_dim": ("time_embedding.0.weight", 1),
    "text_dim": ("text_embedding.0.weight", 1),
    "out_dim": ("head.head.weight", 0),
}
DIFFUSERS = {"num_attention_heads": "num_heads", "in_channels": "in_dim", "out_channels": "out_dim"}
FIXED: dict[str, tuple[Any, ...]] = {  # the settings that are supported, with their allowed values
    "patch_size": ([1, 2, 2],),
    "qk_norm": (True, "rms_norm_across_heads"),
    "cross_attn_norm": (True,),
    "window_size": ([-1, -1],),
    "rope_theta": (10000, None),
    "image_dim": (None,),
    "added_kv_proj_dim": (None,),
    "pos_embed_seq_len": (None,),
    "quantization_config": (None,),
}
# The causal models' names for the fields of `Window`.
WINDOW = {"num_frame_per_block": "chunk", "sink_size": "sink", "local_attn_size": "size"}


def read_config(weights: Weights, shapes: dict[str, list[int]], num_heads: int | None, camera: bool) -> WanConfig:
    """Return the config: what the config file says, and for the rest what the tensors' shapes say."""
    origin = weights.config or weights.origin
    if missing := [name for name, _ in SIZES.values() if len(shapes.get(name, ())) < 2]:
        has = ", ".join(list(shapes)[:3]) or "nothing"
        raise ValueError(f"{weights.origin} is not a whole Wan generator; missing: {missing[0]}. It has {has}")
    sizes: dict[str, Any] = {size: shapes[name][axis] for size, (name, axis) in SIZES.items()}
    sizes["out_dim"] //= 4
    sizes["num_layers"] = 1 + max(int(match[1]) for name in shapes if (match := re.match(r"blocks\.(\d+)\.", name)))
    if weights.config:
        sizes |= read_sizes(weights.config, camera)
    sizes |= _live_sizes(weights)
    head_dim = sizes.pop("attention_head_dim", None)
    if num_heads is not None and sizes.setdefault("num_heads", check_int("num_heads", num_heads, 1)) != num_heads:
        raise ValueError(f"num_heads must be {sizes['num_heads']}, as {origin} says; got {num_heads}")
    if "num_heads" not in sizes:
        sizes["num_heads"], rest = divmod(sizes["dim"], HEAD_DIM)
        if rest:
            raise ValueError(f"{origin} has no config, and its width is no multiple of 128: give num_heads")
    try:
        config = WanConfig(**sizes | {"camera": camera})
    except (TypeError, ValueError) as error:
        raise ValueError(f"{origin}: {error}") from None
    if head_dim not in (None, config.head_dim):
        raise ValueError(f"{origin} sets attention_head_dim={head_dim!r}, but the heads are {config.head_dim} wide")
    return config


def read_sizes(file: Path, camera: bool) -> dict[str, Any]:
    """Return the fields of `WanConfig` that the file sets. Raise for a setting that the network lacks."""
    entries = {DIFFUSERS.get(name, name): value for name, value in read_json(file).items()}
    if entries.get("num_heads") is None:
        raise ValueError(f"{file} is not a Wan config: it lacks num_heads")
    fixed = FIXED | {"model_type": ("t2v", "i2v") if camera else ("t2v",)}
    sizes = [field.name for field in fields(WanConfig)]
    check_settings(file, entries, fixed, {*sizes, *WINDOW, "attention_head_dim", "rope_max_seq_len"})
    return {name: entries[name] for name in (*sizes, "attention_head_dim") if entries.get(name) is not None}


def _live_sizes(weights: Weights) -> dict[str, Any]:
    """Return the sizes that a live module's own config sets, and that its tensors do not show."""
    entries = {DIFFUSERS.get(name, name): value for name, value in weights.live_config.items()}
    check_settings(f"the config of {weights.origin}", entries, FIXED, known=entries)
    hidden = ("num_heads", "attention_head_dim", "eps", "text_len")
    return {name: entries[name] for name in hidden if entries.get(name) is not None}


def read_window(file: Path) -> dict[str, Any]:
    """Return the fields of `Window` that the file sets. In the original, a size of -1 with no sink sets neither."""
    window = {WINDOW[name]: value for name, value in read_json(file).items() if name in WINDOW and value is not None}
    if window.get("size") == -1:
        del window["size"]
        if window.get("sink") == 0:
            del window["sink"]
    return window


def add_linear(views: dict[str, Tensor], layer: nn.Linear, *names: str) -> None:
    """Add views of a layer that fuses one or several of a checkpoint's layers, `names`."""
    for name, weight, bias in zip(names, layer.weight.chunk(len(names)), layer.bias.chunk(len(names)), strict=True):
        views[f"{name}.weight"] = weight
        views[f"{name}.bias"] = bias


def checkpoint_views(model: Wan) -> dict[str, Tensor]:
    """Return views of the model's weights under Wan's names and shapes. Writing to a view loads it."""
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
