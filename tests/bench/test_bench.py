"""`specforce bench` and its parts. Nothing here asserts a speed."""

import json
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, partialmethod
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from support import DEVICE, TINY, assert_near, naive_sampler, randn, save_folder, thorough
from support import status as exit_status
from torch.utils.flop_counter import FlopCounterMode

from specforce import Stream, Window, stream
from specforce.bench import end_to_end, runs, throughput, timing
from specforce.bench.flops import chunk_flops
from specforce.bench.rollouts import measure
from specforce.bench.workload import ReplayedDepths, Workload, clustered_depths
from specforce.engine.request import draw_noise
from specforce.models.families import random_model
from specforce.models.family import PROMPT_ROWS
from specforce.models.wan.benchmark import plain_chunks
from specforce.models.wan.tiny_decoder import TinyDecoder, random_weights
from specforce.models.wan.vae import WanVae
from specforce.pipeline.decoding import decoded
from specforce.pipeline.writing import video_writer


@pytest.fixture
def bench(workplace, capsys):
    def run(arguments):
        weights = "" if "--shape" in arguments else "--model wan"
        status = exit_status(f"bench {weights} --repeats 1 --dtype float32 {arguments}")
        return status, *capsys.readouterr()

    return run


@pytest.mark.quick
@pytest.mark.parametrize("mean", [1, 1.01, 1.7, 2.55, 4])
def test_depth_maps_have_their_mean_in_clusters(mean):
    depths = clustered_depths(mean, (2, 6, 30, 52), 3)
    chunks = depths.view(4, -1).float()
    assert (chunks.mean(1) - mean).abs().max() < 2e-3 and chunks.amax(1).eq(4 if mean > 1 else 1).all()
    shuffled = depths.flatten()[torch.randperm(depths.numel())].view_as(depths)
    assert depths.diff().count_nonzero() <= 0.7 * shuffled.diff().count_nonzero()


@pytest.mark.parametrize("window", [Window(2, 1, 5), Window(3, 0, None)])
def test_the_plain_sampler_is_right(model, window):
    prompt = randn(2, 4, 10)
    noise = torch.stack([draw_noise([0, 1], range(12), step, (3, 4, 6), model.device) for step in range(4)])
    latents = torch.cat(list(plain_chunks(model, prompt, 12, (4, 6), window)), 2)
    assert_near(latents, naive_sampler.sample(model, prompt, noise, window)[0], 2e-5)


@pytest.mark.quick
def test_the_ideal_counts_the_flops_that_are_really_done(model):
    depths, window = clustered_depths(2, (2, 8, 2, 3), 2), Window(2, 1, 5)
    options = {"frames": 8, "size": (4, 6), "window": window, "verifier": ReplayedDepths(depths), "graphs": False}
    chunks = stream(model, randn(2, PROMPT_ROWS, 10), **options)
    assert torch.equal(next(chunks).depths.cpu(), depths[:, :2])  # it also pays for the prompt and the timesteps
    for expected in chunk_flops(TINY, window, depths)[1:]:
        with FlopCounterMode(display=False) as counter:
            next(chunks)
        assert sum(counter.get_flop_counts()["Wan"].values()) == expected


def test_the_report_states_its_units_and_derives_its_figures(bench, workplace, monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "kernel_split", workplace)
    monkeypatch.setattr(timing, "timed", lambda device, call, *args: (0.5, call(*args)))
    status, out, _ = bench(
        "--size 32x48 --batch 2 --window 3,0,3 --frames 21 --json --plot fps.svg --profile trace.json"
    )
    report = json.loads(out)
    assert status == 0 and (report["latent_frames"], report["video_frames"], report["pixels"]) == (6, 21, [32, 48])
    assert report["counted"] | {"decoding": False, "clean_pass": True, "warm_up": False} == report["counted"]
    for run in report["runs"]:
        assert run["fps"] == {"whole_clip": 2 * 21 / 1, "full_window": 2 * 12 / 0.5}
        assert run["chunk_ms"] == {"median": 500, "p99": 500, "first": 500}
        assert run["full_window"]["realised_over_ideal"] == 1 / run["full_window"]["ideal"]
    assert [round(run["mean_steps"], 1) for run in report["runs"]] == [4, 2.6, 1.7]
    assert [stage["name"] for stage in report["ablation"]][1:] == [
        "+ compaction",
        "+ fused kernels",
        "+ merged clean pass",
        "+ graphs",
    ]
    assert sum(kernel["share"] for kernel in report["kernels"]) == pytest.approx(1)
    assert "<svg" in (tmp_path / "fps.svg").read_text()
    names = {event.get("name") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert {"chunk 1", "step 4", "pass: 36 clean rows + 36 rows"} <= names


def test_saved_depths_set_the_shape_and_a_wrong_result_fails(bench, change_plain):
    save_file({"depths": torch.full((1, 6, 2, 3), 3, dtype=torch.uint8), "latents": torch.ones(1)}, "saved.safetensors")
    status, out, _ = bench("--depths saved.safetensors --no-ablation")
    assert status == 0 and "21 video frames (6 latent) at 32x48" in out and "3.00 steps" in out
    assert "full window" not in out and "WRONG" not in out
    assert bench("--depths saved.safetensors --size 64x64")[0] == 2

    change_plain(lambda latents: 1.01 * latents)
    status, out, _ = bench("--depths saved.safetensors --no-ablation")
    assert status == 1 and "WRONG" in out


def has_speeds():
    return Path("report.json").exists() and "runs" in json.loads(Path("report.json").read_text())


@pytest.mark.parametrize("stopped_in, repeats", [("a repeat", 1), ("the profile", 2)])
def test_an_interrupted_run_keeps_its_checked_figures(bench, monkeypatch, stopped_in, repeats):
    timed = timing.timed

    def interrupt(*args):
        raise KeyboardInterrupt

    def until_the_first_speeds(*args):
        return (interrupt if has_speeds() else timed)(*args)

    monkeypatch.setattr(timing, "kernel_split", interrupt)
    if stopped_in == "a repeat":
        monkeypatch.setattr(timing, "timed", until_the_first_speeds)
    status, out, _ = bench("--size 32x48 --frames 21 --repeats 2 --no-ablation -o report.json")
    assert status == 130 and all(words in out for words in ("cold start", "stopped early", "plain PyTorch"))
    report = json.loads(Path("report.json").read_text())
    assert not report["complete"] and "kernels" not in report and report["cold_start_s"] > 0
    assert [run["repeats"] for run in report["runs"]] == [repeats] * 3
    assert [check["ok"] for check in report["checks"]] == [True] * 3


def test_a_wrong_repeat_is_not_hidden_by_a_right_one(bench, change_plain):
    change_plain(lambda latents: latents if has_speeds() else 1.01 * latents)
    status, out, _ = bench("--size 32x48 --frames 21 --repeats 2 --no-ablation -o report.json --json")
    assert status == 1
    assert json.loads(out) == json.loads(Path("report.json").read_text()) and json.loads(out)["complete"]


@pytest.fixture
def with_decoder(bench, tmp_path):
    save_folder(random_model(replace(TINY, in_dim=16, out_dim=16)), tmp_path / "wide")
    return lambda more: bench(f"--model wide --size 16x16 --frames 21 --mean-steps 1 --no-ablation {more}")


def test_end_to_end_figures_on_a_made_up_clock(with_decoder, change_plain, monkeypatch):
    """A chunk takes 5 s to generate and 2 s to decode, and a frame 1 s to encode."""
    av = pytest.importorskip("av")
    clock = [0.0]
    frames_written = []
    next_chunk = Stream.__next__

    def taking(seconds, function):
        def slow(*args):
            clock[0] += seconds
            return function(*args)

        return slow

    @contextmanager
    def slow_writer(path, fps):
        with video_writer(path, fps) as write:
            yield lambda frames: taking(len(frames), write)(frames)
        with av.open(path) as container:
            frames_written.append(sum(1 for _ in container.decode(video=0)))

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(Stream, "__next__", lambda self: taking(5, lambda chunk: chunk)(next_chunk(self)))
    change_plain(taking(5, torch.clone))
    monkeypatch.setattr(TinyDecoder, "decode", taking(2, TinyDecoder.decode))
    monkeypatch.setattr(end_to_end, "video_writer", slow_writer)
    status, out, _ = with_decoder("--decoder tiny --batch 2 --json")
    rows = json.loads(out)["end_to_end"]["runs"]
    assert status == 0 and [row["mean_steps"] for row in rows] == [4, 1] and set(frames_written) == {21}
    for row in rows:
        assert row["fps"] == 42 / (10 + 4 + 42)
        assert row["first_frame_ms"] == 7000
        assert row["stages"] == {
            name: {"ms": 1000 * seconds, "share": seconds / 56}
            for name, seconds in {"generating": 10, "decoding": 4, "copying": 0, "encoding": 42}.items()
        }


def test_a_decoder_from_a_file_without_pyav_and_wrong_frames(with_decoder, monkeypatch):
    save_file(random_weights(), "taew2_1.safetensors")
    monkeypatch.setitem(sys.modules, "av", None)
    status, out, _ = with_decoder("--decoder taew2_1.safetensors")
    assert status == 0 and "first frame ms" in out and "(taew2_1.safetensors; no MP4 encoding)" in out

    def mirrored(*args):
        return (replace(chunk, frames=chunk.frames.flip(3)) for chunk in decoded(*args))

    monkeypatch.setattr(end_to_end, "decoded", mirrored)
    status, out, _ = with_decoder("")  # by default the fewest steps are decoded, and come first
    assert out.split("\n\n")[1].startswith("decoding counted")
    assert status == 1 and [line for line in out.splitlines() if "end to end" in line and "WRONG" in line]


@pytest.mark.thorough
def test_the_wan_vae_at_its_real_size(with_decoder):
    pytest.importorskip("diffusers")
    status, out, _ = with_decoder("--decoder wan")
    assert status == 0 and "Wan VAE, random weights" in out and "our decoder against diffusers'" in out


@pytest.mark.parametrize(
    "mistake, message",
    [
        ("--mean-steps 5", "mean steps must be in [1, 4]; got 5"),
        ("--repeats 0", "--repeats must be at least 1"),
        ("--batch 0", "--batch must be at least 1"),
        ("--layers 2", "--layers changes a random --shape"),
        ("--method teacache", "calibrate"),
        ("--plot fps.gif", "--plot: must end in"),
        ("--profile nowhere/trace.json", "a folder that exists"),
        ("--size 160000x160000", "GB free"),
        ("-o report.txt", "--output: must end in .json"),
        ("-o same.json --profile same.json", "must be different files"),
        ("--decoder tiny", "latents of 16 channels; this model's have 3"),
        ("--shape small --decoder tinny", "wan, tiny or a TAEHV file; got tinny"),
        ("--shape small --decoder wan/diffusion_pytorch_model.safetensors", "is not taew2_1"),
    ],
)
def test_mistakes(bench, mistake, message):
    status, out, error = bench(mistake)
    assert (status, out, error.count("\n")) == (2, "", 1) and message in error


FEW = {"model": "wan", "size": (32, 48), "frames": 21, "mean_steps": [2], "repeats": 1, "ablate": False}
FEW |= {"device": DEVICE, "dtype": torch.float32}


def test_any_method_is_a_row_with_its_own_steps_and_check(workplace, monkeypatch):
    methods = ["reuse:FRRF", "training-free:budget=2,refresh=first-layer", "none:clean_pass=no", "oracle:budget=2"]
    methods.append("training-free:keep=0/0.5/1")
    report = measure(methods=methods, **FEW)
    assert [run["mean_steps"] for run in report["runs"][2:]] == pytest.approx([3, 3, 4, 3, 3.25], abs=0.06)
    assert [check["ok"] for check in report["checks"]] == [True] * 7
    assert all(f"\n{run['method']} " in str(report) for run in report["runs"][2:])

    monkeypatch.setitem(runs.BARE, "clean_pass", True)
    assert [check["ok"] for check in measure(methods=["none:clean_pass=no"], **FEW)["checks"]] == [True, True, False]


@pytest.mark.parametrize("backend", ["eager", thorough("inductor")])
@pytest.mark.parametrize("shape", ["small-world", thorough("small-worldplay")])
def test_the_plain_sampler_compiles_whole(workplace, monkeypatch, backend, shape):
    graphs, compile = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    if backend == "eager":
        monkeypatch.setattr(
            torch, "compile", lambda block, mode, fullgraph: compile(block, backend=counting, fullgraph=fullgraph)
        )
    torch.compiler.reset()
    throughput._compiled.cache_clear()
    report = measure(**FEW | {"model": None, "shape": shape, "size": (16, 32), "frames": 29}, compile=True)
    assert all(check["ok"] for check in report["checks"]) and "compiled" in report["checks"][1]["name"]
    assert report["runs"][0]["whole_clip"]["engine_gain_over_compiled"] > 0 and "plain PyTorch, compiled" in str(report)
    assert len(graphs) == 2 * (backend == "eager")  # for an empty cache and a filled one, whatever the layers


@pytest.mark.thorough
def test_the_decoder_stands_beside_diffusers_eager_and_compiled(monkeypatch):
    diffusers = pytest.importorskip("diffusers")
    monkeypatch.setattr(
        diffusers, "AutoencoderKLWan", partial(diffusers.AutoencoderKLWan, base_dim=8, num_res_blocks=1)
    )
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    decoders = end_to_end.EndToEnd(Workload(shape="small").pipeline(torch.device(DEVICE), torch.float32), "wan")
    rows, errors = decoders.beside_diffusers(SimpleNamespace(latents=[randn(1, 16, 2, 2, 2)]), 1, compiles=True)
    assert list(rows) == ["ours", "diffusers", "diffusers, compiled"] and rows["ours"]["over_ours"] == 1
    assert len(errors) == 2 and 0 < max(errors) < (1e-4 if DEVICE == "cpu" else 1e-2)


@pytest.mark.thorough
def test_a_world_models_picture_is_encoded_within_each_timed_clip(workplace, monkeypatch):
    diffusers = pytest.importorskip("diffusers")
    monkeypatch.setattr(diffusers, "AutoencoderKLWan", narrow := type("Narrow", (diffusers.AutoencoderKLWan,), {}))
    monkeypatch.setattr(narrow, "__init__", partialmethod(narrow.__init__, base_dim=4, num_res_blocks=1))
    encode, clock = WanVae.encode, [0.0]

    def slow_encode(*args):
        clock[0] += 1000
        return encode(*args)

    monkeypatch.setattr(WanVae, "encode", slow_encode)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0] + time.perf_counter()))
    world = {"model": None, "shape": "small-world", "layers": 1, "size": (16, 16), "frames": 13, "mean_steps": [1]}
    for row in measure(**FEW | world, decoder="wan")["end_to_end"]["runs"]:
        assert row["stages"]["conditioning"]["share"] > 0.9 and row["fps"] < 13 / 1000 and row["first_frame_ms"] > 1e6
