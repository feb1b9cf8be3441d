"""Graphs recorded on one chunk and replayed on others. On a GPU they are real; elsewhere see tape.py."""

from dataclasses import replace

import naive_sampler
import pytest
import torch
from support import DEVICE, TINY, assert_near, randn
from tape import HOST_TRAFFIC, Tape

from specforce import Schedule, Window, generate, stream, warm_up, workspace
from specforce.graphs import graph_problem
from specforce.models.wan import random_model
from specforce.ops import attention_table
from specforce.ops.gelu import epilogue_is_tanh
from specforce.verifiers import FixedBudget, FixedDepths, TrainingFree
from specforce.video import Video

# A tape freezes the same arguments whichever backend is behind an operator, and the interpreter is slow.
QUICK = "triton" if DEVICE == "cuda" else "torch"


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr("specforce.video.pick_backend", lambda backend, device: "triton")
    return random_model(TINY, device=DEVICE)


@pytest.mark.parametrize("B", [1, 3])
def test_replays_serve_other_chunks_active_sets_prompts_and_schedules(model, taped, B):
    size, window, counts = (16, 48 // B), Window(2, 1, 5, relative=True), []  # 384 tokens a chunk
    for steps in (naive_sampler.FOUR_STEPS, [(900, 0.9, 1), (700, 0.6, 0.7), (300, 0.3, 0.4), (50, 0.1, 0.2)]):
        prompts, noise = {0: randn(B, 3 + len(taped), 10), 6: randn(B, 2, 10)}, randn(4, B, 3, 8, *size)
        depths = torch.randint(1, 5, (B, 8, 8, size[1] // 2))
        depths[0, 2:4], depths[:, 4:6], depths[-1, 4, 0, 0] = 1, 2, 4
        options = {"verifier": FixedDepths(depths), "schedule": Schedule(*zip(*steps, strict=True)), "graphs": True}
        result = generate(model, prompts, noise=noise, window=window, backend=QUICK, **options)
        assert_near(result.latents, naive_sampler.sample(model, prompts, noise, window, depths, steps=steps)[0], 2e-5)
        counts.append(len(taped))
    assert counts == [3, 3] and sorted(flow.shape[1] for _, (flow, _) in taped) == [128, 256, 384]


def test_replays_on_the_triton_kernels(model, taped):
    options = {"frames": 2, "size": (8, 36), "window": Window(1, 0, 2), "verifier": TrainingFree(0.97, 0.8)}
    prompts = randn(2, 3, 10)
    graphed, eager = (
        generate(model, prompts, backend="triton", **options),
        generate(model, prompts, backend="torch", graphs=False, **options),
    )
    assert taped and torch.equal(graphed.depths, eager.depths)
    assert_near(graphed.latents, eager.latents, 2e-5)


@torch.inference_mode()
def test_padding_rows_write_nothing(model, taped):
    space = workspace.Workspace(model, workspace.Layout(2, (4, 10), Window(), 3, QUICK, True))
    video = Video(model, space)
    video.set_prompt(randn(2, 3, 10))
    video.step(randn(2, 120, 12), 1000.0, video.everything)
    before = torch.stack(space.cache.keys + space.cache.values)
    active = video.first_rows(5)
    output = video.step(
        randn(2, 120, 12), 500.0, active._replace(flat=active.flat.where(active.flat < 0, active.flat + 7))
    )
    changed = (torch.stack(space.cache.keys + space.cache.values) != before).flatten(3).any(3).any(0)
    assert changed.nonzero().tolist() == [[0, slot] for slot in range(7, 12)]
    assert output.places.tolist() == [[7, 8, 9, 10, 11] + [-1] * 123]


def test_cudnn_gets_only_whole_chunks_and_buckets_of_a_full_window(as_a_card, taped, monkeypatch):
    monkeypatch.setattr(attention_table, "MANY_TILES", 1)
    monkeypatch.setattr(attention_table, "MANY_KEYS", 1)
    model = random_model(replace(TINY, num_layers=1, dim=64, num_heads=1), device=DEVICE, dtype=torch.float16)
    prompt, noise, depths = randn(1, 3, 10), randn(4, 1, 3, 4, 20, 28), torch.randint(1, 3, (1, 4, 10, 14))
    for window, shapes in [
        (Window(1, 0, 3), {(256, 140), (256, 280), (256, 420), (128, 420)}),
        (Window(1, 0, None), set()),
    ]:
        as_a_card.clear()
        depths[..., :2, :] = 2
        result = generate(model, prompt, noise=noise, window=window, verifier=FixedDepths(depths))
        assert {(rows, splits * keys) for splits, rows, keys in as_a_card} == shapes
        assert_near(result.latents, naive_sampler.sample(model, prompt, noise, window, depths)[0], 2e-3)


def test_warm_up_leaves_nothing_to_capture_and_changes_no_result(model, taped, monkeypatch):
    monkeypatch.setattr("specforce.warming.pick_backend", lambda backend, device: "triton")
    shape, prompt = {"size": (16, 24), "window": Window(3, 0, 6), "backend": QUICK}, randn(1, 3, 10)
    warm_up(model, **shape)
    assert len(taped) == 3
    options = {"frames": 9, "verifier": FixedDepths(torch.randint(1, 5, (1, 9, 8, 12))), **shape}
    assert_near(
        generate(model, prompt, **options).latents, generate(model, prompt, graphs=False, **options).latents, 2e-5
    )
    assert len(taped) == 3


def test_graphs_that_cannot_run_are_refused(model):
    assert (graph_problem(model, "auto") is None) == (DEVICE == "cuda")
    with pytest.raises(ValueError, match="graphs=True needs the Triton kernels on one CUDA device, but the"):
        generate(model, randn(1, 3, 10), backend="torch", graphs=True)


@torch.inference_mode()
def test_a_layer_is_at_most_16_operators():
    def launches(layers):
        model = random_model(replace(TINY, num_layers=layers), device=DEVICE)
        video = Video(model, workspace.Workspace(model, workspace.Layout(1, (2, 3), Window(), 3, "auto", False)))
        video.set_prompt(randn(1, 3, 10))
        video.step(randn(1, 18, 12), 1000.0, video.everything)
        with Tape() as tape:
            video.step(randn(1, 18, 12), 1000.0, video.first_rows(5))
        return sum(not operator.is_view and operator._opname != "new_empty" for operator, *_ in tape.calls)

    assert launches(3) - launches(2) == 13


@pytest.mark.parametrize(
    "verifier, reads",
    [(None, 1), (TrainingFree(0, 0), 4), (FixedDepths(2), 2), (FixedBudget(TrainingFree()), 1),
     (FixedBudget(TrainingFree(), (0.5, 0, 0)), 1)],
)  # fmt: skip
@pytest.mark.parametrize("B", [1, 2])
def test_host_reads_a_chunk(model, monkeypatch, verifier, reads, B):
    """Outside the operators, whose kernels dry_run.py runs on tensors without values."""
    chunks = stream(model, randn(B, 3, 10), size=(4, 6), verifier=verifier, graphs=False)
    next(chunks)
    tape, outside, tolist = Tape(), [], torch.Tensor.tolist

    def counted(x):  # a dispatch mode does not see it, and is off inside an operator
        outside.extend([x] * torch._C._len_torch_dispatch_stack())
        return tolist(x)

    monkeypatch.setattr(torch.Tensor, "tolist", counted)
    with tape:
        next(chunks)
    others = [operator for operator, *_ in tape.calls if operator._opname in HOST_TRAFFIC]
    assert (len(outside), others) == (reads, [])


def test_the_gelu_is_the_tanh_form_everywhere():
    layer, x = torch.nn.Linear(64, 96, device=DEVICE).requires_grad_(False), 4 * randn(1500, 64)
    z = x.double() @ layer.weight.double().T + layer.bias
    tanh = 0.5 * z * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (z + 0.044715 * z**3)))
    out = randn(1500, 96)
    torch.ops.specforce.linear_gelu(x, layer.weight, layer.bias, out, "auto")
    assert_near(out, tanh, 2e-5)
    assert epilogue_is_tanh(torch.device(DEVICE)) == (DEVICE == "cuda")
