"""`WanAttnProcessor` against diffusers' own."""

import pytest
import torch
from support import DEVICE, assert_near, randn

from specforce.integrations import WanAttnProcessor


@pytest.mark.parametrize(
    "attention, with_image, fused", [("auto", False, False), ("triton", True, True), ("int8", True, False)]
)
@torch.no_grad()
def test_the_transformer_gives_what_it_gave(attention, with_image, fused):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16, "num_layers": 1}
    sizes |= {"image_dim": 8, "added_kv_proj_dim": 128} if with_image else {}
    transformer = diffusers.WanTransformer3DModel(num_attention_heads=1, **sizes).to(DEVICE)
    if fused:
        transformer.fuse_qkv_projections()
    outputs = []
    for name in ("attn1", "attn2"):
        getattr(transformer.blocks[0], name).register_forward_hook(lambda _, x, y: outputs.append(y))
    inputs = randn(2, 4, 2, 4, 6), torch.tensor([10, 900]), randn(2, 512, 8), randn(2, 5, 8) if with_image else None
    transformer(*inputs)
    transformer.set_attn_processor(WanAttnProcessor(attention))
    transformer(*inputs)
    for ours, theirs in zip(outputs[2:], outputs[:2], strict=True):
        assert_near(ours, theirs, 5e-2 if attention == "int8" else 1e-5)
    assert attention != "int8" or (outputs[2] - outputs[0]).abs().max() > 1e-4


def test_an_unknown_kernel_is_refused_at_once():
    with pytest.raises(ValueError, match="attention must be"):
        WanAttnProcessor("quick")


def test_another_kind_of_attention_is_refused_by_name():
    animate = pytest.importorskip("diffusers.models.transformers.transformer_wan_animate")
    face = animate.WanAnimateFaceBlockCrossAttention(dim=8, heads=1, dim_head=8, processor=WanAttnProcessor())
    with pytest.raises(ValueError, match="got WanAnimateFaceBlockCrossAttention"):
        face(torch.randn(1, 4, 8), torch.randn(1, 2, 2, 8))
