"""HY-WorldPlay: the original's outputs, and a small random model."""

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from specforce.models.hy_worldplay.checkpoint import checkpoint_views
from specforce.models.hy_worldplay.config import WorldPlayConfig
from specforce.world import PosedScene, PosePath, join_prompt
from support import DEVICE, randn
from support.golden import GOLDEN as WAN

GOLDEN = WAN.with_name("hy-worldplay-tiny")
BAR = 2e-5
TINY = WorldPlayConfig(
    dim=64, ffn_dim=48, num_heads=2, num_layers=2, out_dim=3, words_dim=6, glyph_dim=4, glyph_hidden_dim=8,
    vision_dim=5, text_len=8, glyph_len=4, vision_len=4, rope_split=(4, 14, 14),
)  # fmt: skip


def golden_case():
    """Return the stored case's tensors, its prompt and its scene."""
    file = GOLDEN / "case.safetensors"
    case = load_file(file, DEVICE)
    prompt = join_prompt(case["text_embeds"], case["text_mask"], case["glyph_embeds"], case["glyph_mask"])
    path = PosePath(safe_open(file, "pt").metadata()["pose"])
    return case, prompt, PosedScene(case["image_latent"], case["vision_embeds"], path)


def random_prompt(words=5, glyphs=2):
    def mask(rows):
        return torch.arange(8, device=DEVICE)[None] < rows

    return join_prompt(randn(1, 8, TINY.words_dim), mask(words), randn(1, 8, TINY.glyph_dim), mask(glyphs))


def random_scene(pose, size=(1, 3), batch=1):
    return PosedScene(randn(batch, TINY.out_dim, 1, *size), randn(batch, 3, TINY.vision_dim), PosePath(pose))


def checkpoint_of(model):
    with checkpoint_views(model) as views:
        return {name: view.cpu().clone().contiguous() for name, view in views.items()}
