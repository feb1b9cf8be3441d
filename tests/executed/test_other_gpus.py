"""What differs on the GPUs that people own: kernels, libraries' faults, and memory."""

import json
import math
import sys

import pytest
import torch
from support import ROOT, TINY, python, randn, thorough
from support.hard_inputs import filled_store

from specforce import Pipeline, generate, ops
from specforce.engine import blank_request
from specforce.models.families import random_model
from specforce.models.offloading import OffloadedEncoder
from specforce.models.precision import with_precision
from specforce.models.wan import decoder_workspace
from specforce.models.wan.decoder import WanDecoder
from specforce.ops import backends, tuning
from specforce.ops.attention import int8
from specforce.ops.attention.call import AttentionCall
from specforce.ops.testing import references
from specforce.ops.testing.cases import relative_error
from specforce.triton_kernels import FOR_INT8
from specforce.tuner import candidates, trial
from specforce.utils.memory import free_bytes

CUDA = torch.device("cuda", 0)
USABLE_MIB = {16: 15_300, 24: 23_400, 32: 31_400}  # less a CUDA context and a desktop


@pytest.mark.any_gpu
def test_auto_takes_cudnn_untried_only_on_hopper():
    q, k = (torch.empty(1, n, 12, 128, dtype=torch.bfloat16, device=CUDA) for n in (4680, 4680))
    assert ops.attention_choice(q, k, k).backend == ("cudnn" if backends.arch_of(CUDA) == 90 else "triton")


@pytest.mark.any_gpu
def test_the_tuner_passes_this_gpus_8_bit_kernel_and_can_store_its_tiles():
    shape = tuning.Shape(heads=1, keys=300, rows=70)
    first, *others = [x for x in candidates.candidates_for(shape, CUDA, 4) if x.kernel == "int8"]
    assert others and all(tuning._tiles("int8_tiles", x.options) for x in (first, *others))
    few_repeats = first._replace(calls=lambda device: [call._replace(repeats=1) for call in first.calls(device)])
    assert trial.examine(few_repeats, CUDA).outcome == trial.PASSED


def test_the_tuner_sees_a_launch_that_a_graph_lacks():
    x = randn(4, 4)
    out = torch.empty_like(x)

    def run():
        return out if torch.cuda.is_current_stream_capturing() else out.copy_(x)

    candidate = trial.Candidate("eager", "eager", {}, lambda device: [trial.Call("4 rows", run, x.double(), 4)])
    verdict = trial.examine(candidate, CUDA)
    assert verdict.outcome == "wrong" and "replayed" in verdict.detail


@pytest.mark.any_gpu
def test_the_other_8_bit_tiles(under_two_schedules):
    if backends.arch_of(CUDA) not in FOR_INT8:
        pytest.skip("this GPU has another kernel")
    _, tiles = FOR_INT8[backends.arch_of(CUDA)]
    q, k, v = (randn(1, n, 2, 128, dtype=torch.bfloat16) for n in (70, 403, 403))
    cache = filled_store(k, v, "triton")
    scales = {"k_scale": cache.key_scale[0], "v_scale": cache.value_scale[0]}
    call = AttentionCall(q, cache.keys[0], cache.values[0], 128**-0.5, **scales)
    got = under_two_schedules(lambda: int8.run_int8(call, tiles))
    assert relative_error(got, *references.active_attention(q, k, v)) < 0.045


def test_a_gpu_without_an_8_bit_kernel_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(backends, "arch_of", lambda device: 86)
    model = random_model(TINY, device=CUDA)
    q = randn(1, 4, 1, 32)
    options = {"size": (2, 2), "frames": 3, "attention": "int8"}
    for call in (lambda: ops.int8_attention(q, q, q), lambda: generate(model, randn(1, 3, 10), **options)):
        with pytest.raises(RuntimeError, match=r"this GPU is sm_86; backend='torch'"):
            call()
    assert generate(model, randn(1, 3, 10), **options, backend="torch").saturation == 0


@pytest.mark.any_gpu
def test_fp8_stays_out_of_graphs_where_torch_ignores_the_stream(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.11.0"))
    model = random_model(TINY, device=CUDA, dtype=torch.bfloat16)
    assert blank_request(model, 1).layout.graphs
    model = with_precision(model, "fp8")
    assert blank_request(model, 1).layout.graphs == (backends.arch_of(CUDA) != 89)
    if backends.arch_of(CUDA) == 89:
        with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(RuntimeError, match="default stream"):
            model.blocks[0].qkv(randn(1, 2, TINY.dim, dtype=torch.bfloat16))


def test_a_missing_c_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.warns(UserWarning, match="needs a C compiler"):
        assert "C compiler" in backends.triton_problem.__wrapped__(CUDA)


def test_the_pool_of_a_graph_is_not_free():
    size = 200 << 20
    graph = torch.cuda.CUDAGraph()
    before = free_bytes(CUDA)
    with torch.cuda.graph(graph):
        torch.empty(size, dtype=torch.uint8, device=CUDA)[:4].zero_()
    assert free_bytes(CUDA) <= before - size


def test_an_encoder_gives_the_same_block_by_block():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 3, "num_heads": 2}
    model = transformers.UMT5EncoderModel(transformers.UMT5Config(**sizes, attn_implementation="eager")).eval()
    ids = torch.randint(50, (2, 7))
    blocks_on_device = []

    def count(*_):
        blocks_on_device.append(sum(next(block.parameters()).is_cuda for block in model.encoder.block))

    with torch.no_grad():
        want = model(ids).last_hidden_state
        for block in model.encoder.block:
            block.layer[0].register_forward_hook(count)
        encoder = OffloadedEncoder(model, CUDA, stays=False)
        for room, expected in ((math.inf, 1), (0, 3), (1e15, 1)):
            encoder.leave_room(room)
            with encoder.running():
                got = model(ids.cuda()).last_hidden_state
            torch.testing.assert_close(got.cpu(), want, rtol=1e-4, atol=1e-4)
            assert got.is_cuda and blocks_on_device[-3:] == [expected] * 3
            assert {weight.is_cuda for weight in model.parameters()} == {expected == 3}


@pytest.mark.thorough
def test_worldplays_encoders_give_the_same_block_by_block(hub):
    encoder = Pipeline.from_pretrained("hy-worldplay", device=CUDA, dtype=torch.float32).text_encoder
    prompts = ['a sign that says "fox"']
    whole = encoder(prompts)
    encoder.leave_room(math.inf)
    torch.testing.assert_close(encoder(prompts), whole)
    assert not any(weight.is_cuda for weight in encoder.model.parameters())


def test_a_small_gpu_keeps_the_decoders_state_on_the_host(monkeypatch):
    latents = randn(1, 16, 2, 2, 2)
    roomy, small = (WanDecoder.random(CUDA, backend="torch", base_dim=4) for _ in range(2))
    want, _ = roomy.decode(latents)
    monkeypatch.setattr(decoder_workspace, "free_bytes", lambda device: 0)
    _, state = small.decode(latents[:, :, :1])
    assert all(x.is_cpu for x in state)
    torch.testing.assert_close(small.decode(latents[:, :, 1:], state)[0], want[:, :, 1:])


@pytest.mark.parametrize(
    "gigabytes, preset, job",
    [
        (16, "self-forcing", "calls"),
        thorough(16, "longlive", "calls"),
        (24, "self-forcing", "live"),
        thorough(24, "longlive", "live"),
        thorough(32, "longlive", "live"),
    ],
)
def test_memory_at_full_size(monkeypatch, gigabytes, preset, job):
    if "fake_cuda" not in sys.modules:
        pytest.skip("it needs the simulated GPU, whose memory can be chosen")
    for name, value in {"HOLLOW": 1, "ARCH": 89, "MIB": USABLE_MIB[gigabytes], "KERNELS": ""}.items():
        monkeypatch.setenv(f"FAKE_CUDA_{name}", str(value))
    result = python(ROOT / "tests" / "support" / "rehearse_memory.py", preset, job)
    assert result.returncode == 0, result.stderr[-3000:]
    figures = json.loads(result.stdout)
    print(gigabytes, preset, job, figures)
    assert len(set(figures["captures"])) == 1  # so no prompt has discarded a graph
    assert figures["encoder_stays"] == (gigabytes == 32)
