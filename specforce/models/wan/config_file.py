"""A checkpoint's config: from its tensors' shapes, and from a config.json in Wan's words or in diffusers'."""

import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from ...ops.checks import check_int
from ...utils.files import read_json
from ..loading.sources import Weights, check_settings
from .config import WanConfig

HEAD_DIM = 128  # of every published model
SIZES = {  # each size as a tensor's axis
    "dim": ("patch_embedding.weight", 0),
    "in_dim": ("patch_embedding.weight", 1),
    "ffn_dim": ("blocks.0.ffn.0.weight", 0),
    "freq_dim": ("time_embedding.0.weight", 1),
    "text_dim": ("text_embedding.0.weight", 1),
    "out_dim": ("head.head.weight", 0),
}
DIFFUSERS = {"num_attention_heads": "num_heads", "in_channels": "in_dim", "out_channels": "out_dim"}
FIXED: dict[str, tuple[Any, ...]] = {  # the values that describe the network which we run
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
WINDOW = {"num_frame_per_block": "chunk", "sink_size": "sink", "local_attn_size": "size"}  # of the causal models


def read_config(weights: Weights, shapes: dict[str, list[int]], num_heads: int | None, camera: bool) -> WanConfig:
    """What the config file says, and for the rest what the tensors' shapes do."""
    origin = weights.config or weights.origin
    if missing := [name for name, _ in SIZES.values() if len(shapes.get(name, ())) < 2]:
        has = ", ".join(list(shapes)[:3]) or "nothing"
        raise ValueError(f"{weights.origin} is not a whole Wan generator; missing: {missing[0]}. It has {has}")
    sizes: dict[str, Any] = {size: shapes[name][axis] for size, (name, axis) in SIZES.items()}
    sizes["out_dim"] //= 4
    sizes["num_layers"] = 1 + max(int(match[1]) for name in shapes if (match := re.match(r"blocks\.(\d+)\.", name)))
    if weights.config:
        sizes |= read_sizes(weights.config, camera)
    head_dim = sizes.pop("attention_head_dim", None)
    if num_heads is not None and sizes.setdefault("num_heads", check_int("num_heads", num_heads, 1)) != num_heads:
        raise ValueError(f"num_heads must be {sizes['num_heads']}, as {origin} says; got {num_heads}")
    if "num_heads" not in sizes:
        sizes["num_heads"], rest = divmod(sizes["dim"], HEAD_DIM)
        if rest:
            raise ValueError(
                f"{origin} has no config, and a width of {sizes['dim']}, no multiple of 128: give num_heads"
            )
    try:
        config = WanConfig(**sizes | {"camera": camera})
    except (TypeError, ValueError) as error:
        raise ValueError(f"{origin}: {error}") from None
    if head_dim not in (None, config.head_dim):
        raise ValueError(f"{origin} sets attention_head_dim={head_dim!r}, but the heads are {config.head_dim} wide")
    return config


def read_sizes(file: Path, camera: bool) -> dict[str, Any]:
    """The fields of `WanConfig` that the file sets. A setting that the network lacks is refused."""
    entries = {DIFFUSERS.get(name, name): value for name, value in read_json(file).items()}
    if entries.get("num_heads") is None:
        raise ValueError(f"{file} is not a Wan config: it lacks num_heads")
    fixed = FIXED | {"model_type": ("t2v", "i2v") if camera else ("t2v",)}
    sizes = [field.name for field in fields(WanConfig)]
    check_settings(file, entries, fixed, {*sizes, *WINDOW, "attention_head_dim", "rope_max_seq_len"})
    return {name: entries[name] for name in (*sizes, "attention_head_dim") if entries.get(name) is not None}


def read_window(file: Path) -> dict[str, Any]:
    """The fields of `Window` that the file sets. A size of -1, with no sink, is the original's way to set neither."""
    window = {WINDOW[name]: value for name, value in read_json(file).items() if name in WINDOW and value is not None}
    if window.get("size") == -1:
        del window["size"]
        if window.get("sink") == 0:
            del window["sink"]
    return window
