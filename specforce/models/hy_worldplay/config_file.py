"""A checkpoint's config: from its tensors' shapes, and from HunyuanVideo 1.5's config.json if there is one."""

import re
from pathlib import Path
from typing import Any

from ...utils.files import read_json
from ..loading.sources import check_settings
from .config import WorldPlayConfig
from .names import CAMERA_OUT

SIZES = {  # each size as a tensor's axis
    "dim": ("img_in.proj.weight", 0),
    "head_dim": ("double_blocks.0.img_attn_q_norm.weight", 0),
    "ffn_dim": ("double_blocks.0.img_mlp.fc1.weight", 0),
    "out_dim": ("final_layer.linear.weight", 0),
    "words_dim": ("txt_in.input_embedder.weight", 1),
    "glyph_dim": ("byt5_in.fc1.weight", 1),
    "glyph_hidden_dim": ("byt5_in.fc1.weight", 0),
    "vision_dim": ("vision_in.proj.1.weight", 1),
}
ROPE = {"rope_dim_list": "rope_split", "rope_theta": "rope_base"}  # all that the shapes do not tell
FIXED = {  # the values that describe the network which we run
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
    check_settings(
        file, entries, {name: (value,) for name, value in FIXED.items()}, {*from_shapes, *ROPE, *WITHOUT_EFFECT}
    )
