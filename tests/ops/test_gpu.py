"""What only a GPU can show. Every other test also runs on it."""

import pytest
import torch
from support import assert_near, ints, randn

from specforce import generate, ops
from specforce.bench import kernel_cases
from specforce.ops.testing import references

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("case", kernel_cases(), ids=lambda case: case.id)
def test_full_size(case):
    inputs = case.inputs("cuda")
    expected = case.reference(inputs)
    case.check(case.run(inputs), expected)


def test_a_callers_graph_replays_on_new_values_beside_the_engines(model):
    generate(model, randn(1, 3, 10), frames=3, size=(4, 6), graphs=True)
    q, k, v = (randn(1, n, 2, 128, dtype=torch.bfloat16) for n in (70, 5000, 5000))
    kv_len, scores, active = ints([5000]), randn(1, 3, 30, 52), randn(1, 3, 30, 52) > -1

    def run():
        return ops.active_attention(q, k, v, kv_len), *ops.commit(scores, active, 0.0, backend="cuda")

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run()
    for x in (q, k, v, scores):
        x.normal_()
    kv_len.fill_(1234)
    graph.replay()
    assert all(map(torch.equal, replayed, run()))
    assert_near(replayed[0], *references.active_attention(q, k, v, 1234))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize(
    "case", [case for case in kernel_cases("small") if case.id.endswith("/100")], ids=lambda case: case.id
)
def test_another_gpu_than_the_current(case):
    inputs = case.inputs("cuda:1")
    expected = case.reference(inputs)
    case.check(case.run(inputs), expected)
    assert torch.cuda.current_device() == 0


def test_slots_left_on_the_cpu():
    k = randn(1, 2, 1, 32)
    with pytest.raises(ValueError, match=r"slots must have the device of .* got cpu"):
        ops.kv_write(k, k, k.clone(), k.clone(), torch.tensor([[0, 1]]))
