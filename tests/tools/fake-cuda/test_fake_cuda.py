"""The simulated card refuses what a card refuses. Run these with `./run -m pytest`."""

import pytest
import torch


def test_values_are_the_cpus():
    x = torch.randn(5, 7)
    on_card = x.cuda()
    assert on_card.is_cuda
    torch.testing.assert_close((on_card @ on_card.T).cpu(), x @ x.T)


def test_new_memory_holds_nan():
    torch.cuda.empty_cache()  # a block that torch reuses keeps its contents
    assert torch.empty(1 << 20, device="cuda").isnan().all()


def test_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="device"):
        torch.ones(3, device="cuda") + torch.ones(3)


def test_a_capture_changes_nothing_and_a_replay_reads_the_same_addresses():
    total = torch.zeros(3, device="cuda")
    step = torch.ones(3, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += step
    assert total.tolist() == [0, 0, 0]

    graph.replay()
    step.fill_(10)
    graph.replay()
    assert total.tolist() == [11, 11, 11]


def test_a_capture_cannot_read_on_the_host():
    x = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="captur"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.sum().item()
