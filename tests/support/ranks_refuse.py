"""What two ranks must both refuse. Each runs this script."""

import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from specforce import stream
from specforce.integrations import WanAttnProcessor
from specforce.models.families import random_model
from specforce.models.lingbot.network import RAY_CHANNELS
from specforce.world import Scene
from support import WORLD


def camera():
    class Steered(Scene):
        """A live camera, which from the second chunk on each rank steers by itself."""

        def __init__(self):
            self.size = 2, 2

        def inputs(self, first, end):
            shape = end - first, *self.size
            return torch.zeros(1, 5, *shape), torch.full((1, RAY_CHANNELS, *shape), float(first * dist.get_rank()))

    chunks = stream(
        random_model(replace(WORLD, dim=64, num_heads=2)),
        torch.ones(1, 2, 10),
        conditioning=Steered(),
        group=dist.group.WORLD,
    )
    next(chunks)
    with pytest.raises(ValueError, match="must have one camera; theirs differ from frame 3"):
        next(chunks)


def processor():
    import diffusers

    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16, "num_layers": 1}
    transformer = diffusers.WanTransformer3DModel(num_attention_heads=2, **sizes)
    inputs = torch.randn(1, 4, 2, 4, 4), torch.tensor([10]), torch.randn(1, 512, 8)
    theirs = transformer.attn_processors
    transformer.set_attn_processor(WanAttnProcessor())
    transformer(*inputs)  # ranks that each have their own video are served
    transformer.set_attn_processor(theirs)
    mesh = dist.init_device_mesh("cpu", (1, 2), mesh_dim_names=("ring", "ulysses"))
    on_cpu = mock.patch("torch._C._get_accelerator", lambda: torch.device("cpu"))
    with on_cpu, mock.patch("torch.accelerator.device_count", lambda: 1):
        transformer.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=2, mesh=mesh))
    transformer.set_attn_processor(WanAttnProcessor())
    with pytest.raises(ValueError, match="no context parallelism"):
        transformer(*inputs)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with torch.no_grad():
        globals()[sys.argv[1]]()
    dist.destroy_process_group()
