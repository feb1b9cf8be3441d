"""A tensor's name, whichever library or trainer has saved it."""

import re

WRAPPERS = re.compile(r"(?<![^.])(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod|base_layer)\.")
PREFIXES = re.compile(r"^((base_model|model|module|diffusion_model|transformer)\.)+")
FROM_DIFFUSERS = {
    r"\.attn1\.": ".self_attn.",
    r"\.attn2\.": ".cross_attn.",
    r"\.to_out\.0\.": ".o.",
    r"\.to_([qkv])\.": r".\1.",
    r"(?<!refiner\.blocks\.\d)\.norm2\.": ".norm3.",
    r"\.ffn\.net\.(\d)(\.proj)?\.": r".ffn.\1.",
    r"^scale_shift_table": "head.modulation",
    r"\.scale_shift_table": ".modulation",
    r"^proj_out\.": "head.head.",
    r"^condition_embedder\.(time|text)_embedder\.linear_1\.": r"\1_embedding.0.",
    r"^condition_embedder\.(time|text)_embedder\.linear_2\.": r"\1_embedding.2.",
    r"^condition_embedder\.time_proj\.": "time_projection.1.",
}


def wan_name(name: str) -> str:
    """A tensor's name without the wrappers and prefixes of training code, and in Wan's words if it has diffusers'."""
    name = PREFIXES.sub("", WRAPPERS.sub("", name))
    for pattern, replacement in FROM_DIFFUSERS.items():
        name = re.sub(pattern, replacement, name)
    return name
