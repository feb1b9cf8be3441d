"""A step of someone else's model, on our ops, under `torch.compile`."""

import pytest
import torch
from support import DEVICE, assert_near, randn, thorough
from torch._dynamo.testing import CompileCounterWithBackend


@pytest.mark.parametrize("compiler", ["eager", thorough("inductor")])
def test_one_graph_serves_every_step_of_every_chunk(seeded_and_poisoned, compiler):
    diffusers = pytest.importorskip("diffusers")
    from inside_diffusers import sample

    seeded_and_poisoned.undo()
    sizes = {"num_attention_heads": 1, "attention_head_dim": 32, "text_dim": 8, "ffn_dim": 16, "num_layers": 1}
    model = diffusers.WanTransformer3DModel(**sizes).to(DEVICE)
    arguments = model, randn(1, 3, 8), randn(4, 1, 16, 3, 4, 6), torch.randint(1, 5, (1, 3, 2, 3), device=DEVICE)
    options = {"chunk": 1, "sink": 0, "size": 2, "merge": False}
    counter = CompileCounterWithBackend(compiler)
    got = sample(*arguments, **options, bucket=6, wrap=torch.compile(fullgraph=True, backend=counter))
    assert counter.frame_count == 1
    assert_near(got, sample(*arguments, **options), 1e-4)
