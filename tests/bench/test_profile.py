"""The profile of one chunk: its counts, its sums, and its estimate."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import DEVICE, TINY, save_folder, status
from torch.autograd import DeviceType
from torch.utils.flop_counter import FlopCounterMode

from specforce import Window, bench
from specforce.bench import rollouts, workload
from specforce.bench.flops import ChunkWork
from specforce.bench.profiler import h100, measuring
from specforce.bench.profiler.known_values import KnownValues
from specforce.bench.profiler.tracing import Call, tracing
from specforce.bench.profiler.work import Attention, Gemm, Work
from specforce.models.families import random_model
from specforce.models.wan.network import WanConfig
from specforce.models.wan.tiny_decoder import random_decoder
from specforce.ops.testing.cases import find_case

pytestmark = pytest.mark.usefixtures("workplace")
SMALL = "profile --model wan --dtype float32 --size 32x48 --window 2,1,3 --repeats 1"


def total(report, figure, stage=None, name=None):
    rows = [row for row in report["kernels"] if stage in (None, row["stage"]) and name in (None, row["name"])]
    return sum(row[figure] for row in rows)


@pytest.fixture(scope="module")
def default_estimate():
    return bench.profile(estimate=True)


def test_the_default_chunk_has_the_flops_that_a_trace_of_its_launches_had(default_estimate):
    """A trace of this chunk's launches gave 98.3 TFLOP, with a whole tile of 128 keys for a prompt of 64."""
    text_flops = total(default_estimate, "flops", name="cross_attention")
    assert total(default_estimate, "flops", "generator") + text_flops == pytest.approx(98.3e12, 1e-3)
    assert total(default_estimate, "flops", "decoder") == pytest.approx(22.4e12, 1e-3)
    first = default_estimate["kernels"][0]
    assert (first["name"], first["shape"], first["calls"]) == ("segment_attention", "4680 rows, 18720 keys", 89)
    assert first["bytes"] == 89 * 2 * 1536 * 2 * (4680 + 18720)
    assert first["bound_ms"] == pytest.approx(89 * 4 * 4680 * 18720 * 1536 / 989e9)


def test_the_expected_times_are_those_of_the_model_that_priced_compiled_kernels(default_estimate):
    speeds = default_estimate["estimated_fps"]
    assert speeds["generator"]["expected"] == pytest.approx(65, 0.02)
    assert [speeds["clip"][name] for name in ("low", "expected", "high")] == pytest.approx([44, 51, 58], 0.02)
    assert total(default_estimate, "ms") == pytest.approx(default_estimate["chunk_ms"])
    assert max(map(len, str(default_estimate).splitlines())) <= 100


def test_the_manual_has_the_commands_estimate(default_estimate):
    manual = (Path(__file__).parents[2] / "docs" / "estimates.md").read_text()
    speeds = default_estimate["estimated_fps"]
    figures = "| {:.0f} | **{expected:.0f}** ({low:.0f} to {high:.0f}) |"
    assert figures.format(speeds["generator"]["expected"], **speeds["clip"]) in manual


def test_every_kernel_of_a_profile_has_a_case(default_estimate):
    fastest = {"precision": "fp8", "attention": "int8", "context": ["forcing-kv"], "layers": 2, "decoder": "none"}
    others = [
        bench.profile(estimate=True, method="training-free:mean_steps=1.7,refresh=first-layer", **fastest),
        bench.profile(estimate=True, shape="small-worldplay", size=(64, 64)),
    ]
    names = {row["name"] for report in (default_estimate, *others) for row in report["kernels"]}
    assert {"gemm", "conv2d", "conv3d", "int8_write", "scaled_linear", "prope_kv_write"} <= names
    for name in names - {"gaps", "copy to the host"}:
        assert name.startswith("torch.") or find_case(bench.kernel_cases(), name)


@pytest.mark.parametrize("context", [[], ["forcing-kv"], ["recent:1,2", "short-clean:0"]])
def test_a_dry_run_counts_what_the_formula_does(context):
    """Rows of 384 tokens need no padding."""
    size = {"layers": 3, "size": (128, 256), "decoder": "none", "context": context}
    report = bench.profile(estimate=True, method="none", **size)
    policies = workload.Workload(context=context).context_policies()
    chunk = ChunkWork(WanConfig(num_layers=3), Window(), 128, 15, policies)
    attention = 4 * chunk.step().attention_flops + chunk.history().attention_flops
    assert total(report, "flops", name="segment_attention") == pytest.approx(attention, 0.01)
    assert total(report, "flops") == pytest.approx(4 * chunk.step().flops + chunk.history().flops, 0.005)


def test_an_estimate_takes_a_recipe_without_its_weights():
    options = {"options": {"keep": [0, 0.5, 1]}, "context": ["recent:1,2"], "precision": "fp8", "attention": "auto"}
    identity = {"format": "specforce-calibration", "version": 2, "width": "1536", "fingerprint": "x"}
    Path("recipe.json").write_text(json.dumps(identity | options | {"name": "training-free"}))
    assert status("profile --estimate --layers 2 --decoder none --recipe recipe.json -o out.json --plot out.png") == 0
    report = json.loads(Path("out.json").read_text())
    in_python = bench.profile(estimate=True, layers=2, decoder="none", recipe="recipe.json")
    assert report["kernels"] == in_python["kernels"] and Path("out.png").stat().st_size > 10_000
    attention = {row["shape"]: row["calls"] for row in report["kernels"] if row["name"] == "segment_attention"}
    assert attention == {"4680 rows, 9360 keys": 5, "2432 rows, 9360 keys": 2}
    assert total(report, "calls", name="scaled_linear") > 0


def test_bench_estimates_with_the_same_counts():
    options = {"layers": 2, "decoder": "tiny", "card": "h200"}
    report = bench.profile(estimate=True, **options)
    projected = rollouts.estimate(mean_steps=[], **options)
    assert projected["end_to_end"]["runs"][0]["fps"] == pytest.approx(report["estimated_fps"]["clip"]["limit"])
    assert projected["runs"][-1]["chunk"]["tflop"] == pytest.approx(total(report, "flops", "generator") / 1e12)
    bounds = [row["bound_ms"] for row in report["kernels"]]
    assert bounds == sorted(bounds, reverse=True) and report["kernels"][0]["ms"] is None


@pytest.mark.parametrize(
    "work, us",
    [
        (Work("gemm", Gemm(128 * 132, 256, 904), 0, 0), 2 * 128 * 132 * 256 * 1000 / 720e6),  # one full wave
        (Work("gemm", Gemm(1, 64, 64), 0, 27_000_000), 10),
        (Work("segment_attention", Attention(128 * 11, 1280, 12, 128), 0, 0, backend="hopper"), 10 * 1.7 + 5.5),
    ],
)
def test_expected_times_by_hand(work, us):
    assert h100.expected_ms(work) == pytest.approx((us + 2) / 1e3)


def test_a_measured_profile_adds_up(capsys):
    save_folder(random_model(replace(TINY, in_dim=16, out_dim=16)), Path("wide"))
    command = SMALL.replace("wan", "wide").replace("repeats 1", "repeats 2")
    assert status(f"{command} --decoder tiny -o out.json --plot out.svg") == 0
    report = json.loads(Path("out.json").read_text())
    rows = report["kernels"]
    assert sum(row["ms"] for row in rows) == pytest.approx(report["chunk_ms"])
    assert [row["lost_ms"] for row in rows] == sorted((row["ms"] - row["bound_ms"] for row in rows), reverse=True)
    assert 0 < total(report, "ms", name="gaps") < report["chunk_ms"]
    assert all(row["ms"] > 0 and row["ms_error"] >= 0 for row in rows if row["flops"])
    assert list(report["stages"]) == ["generator", "verifier", "decoder"]
    assert {"torch", "triton", "driver", "kernels"} <= report["versions"].keys()

    decoder = random_decoder()
    _, state = decoder.decode(torch.zeros(1, 16, 2, 4, 6))
    with FlopCounterMode(display=False) as counter:
        decoder.decode(torch.zeros(1, 16, 2, 4, 6), state)
    assert total(report, "flops", "decoder") == counter.get_total_flops()
    assert max(map(len, capsys.readouterr().out.splitlines())) <= 100


def test_the_demo_is_profiled_on_its_own_thresholds():
    report = bench.profile(model="demo", repeats=1, device=DEVICE)
    assert report["method"] == "training-free" and total(report, "calls", name="commit") > 0


def test_no_kernel_times_is_a_failure(monkeypatch, capsys):
    monkeypatch.setattr(torch.profiler.profile, "events", lambda self: [])
    assert status(f"{SMALL} -o out.json") == 1
    assert "no kernel times" in capsys.readouterr().err and not Path("out.json").exists()


def test_a_gpus_kernel_times_are_divided_among_their_calls():
    def on_gpu(name, us, is_range=False):
        elapsed = SimpleNamespace(elapsed_us=lambda: us)
        return SimpleNamespace(name=name, device_type=DeviceType.CUDA, is_user_annotation=is_range, time_range=elapsed)

    def on_host(name, *children, **kernels):
        launched = [SimpleNamespace(name=kernel, duration=us) for kernel, us in kernels.items()]
        return SimpleNamespace(name=name, device_type=DeviceType.CPU, kernels=launched, cpu_children=children)

    gpu = torch.device("cuda")
    real = [on_gpu("mma", 3000), on_gpu("mma", 5000), on_gpu("join", 500), on_gpu("copy", 70), on_gpu("step", 9, True)]
    traced = [on_host("a", on_host("aten::mm", mma=10)), on_host("b", mma=30, join=7), on_gpu("a", 10, True)]
    calls = {label: Call("generator", None, Work(label, "", 0, 0)) for label in "ab"}
    divided = measuring.divide(measuring.kernel_totals(real, gpu), traced, calls, gpu)
    assert {call.work.name: ms for call, ms in divided} == pytest.approx({"a": 2, "b": 6.5, "copy": 0.07})


WHOLE = (
    "residual_norm",
    "qk_rope_kv_write",
    "draft_update",
    "cross_attention",
    "gemm",
    "conv2d",
    "conv3d",
    "int8_write",
)


@pytest.mark.parametrize("name", [*WHOLE, "linear_gelu", "scaled_linear", "causal_norm_silu", "frame_attention"])
def test_a_traced_call_has_the_work_that_its_case_states(name):
    case = find_case(bench.kernel_cases("small", batch=2), name)
    inputs = case.inputs("cpu")
    with torch.inference_mode(), tracing(torch.device("cpu")) as calls:
        case.run(inputs)
    (work,) = (call.work for call in calls.values() if call.work.name == name)
    assert work.flops == case.flops and work.bytes == pytest.approx(case.bytes, 0.05)


def test_known_values_follow_views_and_writes_and_forget_what_weights_touch():
    weight = torch.empty(6, device="meta")
    with KnownValues() as values:
        counts = torch.arange(6, device="meta").view(2, 3)
        counts[:, 1] += torch.tensor([10, 20]).to("meta")
        halves = counts / 2
        assert counts.tolist() == [[0, 11, 2], [3, 24, 5]] and int(counts.max()) == 24
        assert counts[halves > 5].tolist() == [11, 24]
        halves.view(6).add_(weight)
        assert not values.value(halves).any() and counts.is_meta


@pytest.mark.parametrize(
    "options, message",
    [
        ("--estimate --layers 1 --method teacache:0.1", "needs a fixed cost"),
        ("--estimate --model demo", "give a step plan"),
        ("--estimate --repeats 2", "takes no repeats"),
        ("--estimate --no-graphs", "takes no graphs"),
        ("--estimate --backend torch", "default kernels"),
        ("--estimate --layers 1 --decoder none --attention torch", "takes --attention"),
        ("--estimate --card a100 --precision fp8", "no FP8"),
        ("--card h100", "is for --estimate"),
        ("--rows 5", "needs --op"),
        ("--backend hopper", "needs --op"),
        ("--model wan -o wan/config.json", "config.json"),
        ("--op residual_nrom", "did you mean residual_norm"),
        ("--op commit --rows 5", "takes no --rows"),
        ("--op gemm --mean-steps 2", "takes no --mean-steps"),
        ("--op gemm --backend triton", "its backends are torch"),
        ("--op gemm --against wan", "must be a checkout"),
    ],
)
def test_mistakes(capsys, options, message):
    assert status(f"profile {options}") == 2
    assert message in capsys.readouterr().err
