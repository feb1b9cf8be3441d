"""A step of someone else's model, on our ops, as one CUDA graph."""

import pytest
import torch
from support import assert_near
from torch.utils._pytree import tree_leaves, tree_map


def test_one_capture_serves_every_step_of_every_chunk():
    diffusers = pytest.importorskip("diffusers")
    from inside_diffusers import sample

    graphs = []

    def captured(step):
        def run(*arguments):
            if not graphs:
                static = tree_map(torch.clone, arguments)
                step(*static)
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    graphs.append((graph, static, step(*static)))
            ((graph, static, result),) = graphs
            torch._foreach_copy_(tree_leaves(static), tree_leaves(arguments))
            graph.replay()
            arguments[0].x.copy_(static[0].x)
            arguments[0].draft.copy_(static[0].draft)
            return tree_map(torch.clone, result)

        return run

    sizes = {"num_attention_heads": 1, "attention_head_dim": 32, "text_dim": 8, "ffn_dim": 16, "num_layers": 1}
    model = diffusers.WanTransformer3DModel(**sizes)
    inputs = torch.randn(1, 3, 8), torch.randn(4, 1, 16, 3, 4, 6), torch.randint(1, 5, (1, 3, 2, 3))
    options = {"chunk": 1, "sink": 0, "size": 2, "merge": False}
    want = sample(model, *inputs, **options)
    got = sample(model.cuda(), *(x.cuda() for x in inputs), **options, bucket=6, wrap=captured)
    assert_near(got.cpu(), want, 1e-4)
