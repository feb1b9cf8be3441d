"""`specforce bench` and its parts. Nothing here asserts a speed."""

import json
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from support import DEVICE, TINY, assert_near, naive_sampler, randn, save_folder, thorough
from support import status as exit_status
from torch.utils.flop_counter import FlopCounterMode

from specforce import Pipeline, Schedule, Stream, Window, stream
from specforce.bench import end_to_end, runs, throughput
from specforce.bench.flops import chunk_flops
from specforce.bench.rollouts import measure
from specforce.bench.workload import ReplayedDepths, Workload, clustered_depths
from specforce.engine import Runner
from specforce.engine.request import draw_noise
from specforce.models.families import random_model
from specforce.models.family import PROMPT_ROWS
from specforce.models.wan.benchmark import plain_chunks
from specforce.models.wan.tiny_decoder import TinyDecoder, random_weights
from specforce.models.wan.vae import WanVae
from specforce.ops.testing import timing
from specforce.pipeline import WanDecoder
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


def test_the_plain_sampler_follows_any_schedule(model):
    schedule = Schedule((900, 400), (0.8, 0.3), (1, 0.5), Schedule.shifted((1, 0.6, 0.2)), context_timestep=50)
    prompt, window = randn(1, 4, 10), Window(2, 1, 5)
    chunks = stream(model, prompt, frames=6, size=(4, 6), window=window, schedule=schedule, verifier=None)
    for plain, chunk in zip(plain_chunks(model, prompt, 6, (4, 6), window, schedule=schedule), chunks, strict=True):
        assert_near(plain, chunk.latents, 2e-5)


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
    assert [round(run["mean_steps"], 1) for run in report["runs"]] == [4, 2.6, 1.7, 2.4]
    assert [run["clip_mean_steps"] for run in report["runs"]] == [(4 + x["mean_steps"]) / 2 for x in report["runs"]]
    assert [stage["name"] for stage in report["ablation"]][1:] == [
        "+ compaction",
        "+ fused kernels",
        "+ merged clean pass",
        "+ graphs",
    ]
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

    monkeypatch.setattr(timing, "profiled", interrupt)
    if stopped_in == "a repeat":
        monkeypatch.setattr(timing, "timed", until_the_first_speeds)
    status, out, _ = bench("--size 32x48 --frames 21 --repeats 2 --no-ablation -o report.json --profile trace.json")
    assert status == 130 and all(words in out for words in ("cold start", "stopped early", "plain PyTorch"))
    report = json.loads(Path("report.json").read_text())
    assert not report["complete"] and not Path("trace.json").exists() and report["cold_start_s"] > 0
    assert [run["repeats"] for run in report["runs"]] == [repeats] * 4
    assert [check["ok"] for check in report["checks"]] == [True] * 4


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
    assert status == 0 and [row["method"] or row["mean_steps"] for row in rows] == ["default", 4, 1]
    assert set(frames_written) == {21}
    for row in rows:
        assert row["fps"] == 42 / (10 + 4 + 42)
        assert row["on_device_fps"] == 42 / (10 + 4)
        assert row["first_frame_ms"] == 7000
        assert row["stages"] == {
            name: {"ms": 1000 * seconds, "share": seconds / 56}
            for name, seconds in {"generating": 10, "decoding": 4, "copying": 0, "encoding": 42}.items()
        }


def test_a_decoder_from_a_file_without_pyav_and_wrong_frames(with_decoder, monkeypatch):
    save_file(random_weights(), "taew2_1.safetensors")
    monkeypatch.setitem(sys.modules, "av", None)
    status, out, _ = with_decoder("--decoder taew2_1.safetensors")
    assert status == 0 and "first frame ms" in out and "taew2_1.safetensors; no MP4 encoding" in out
    assert max(map(len, out.splitlines())) <= 100

    def mirrored(*args):
        return (replace(chunk, frames=chunk.frames.flip(3)) for chunk in decoded(*args))

    monkeypatch.setattr(end_to_end, "decoded", mirrored)
    status, out, _ = with_decoder("--decoder tiny")
    assert out.split("\n\n")[1].startswith("decoding counted")
    assert status == 1 and [line for line in out.splitlines() if "end to end" in line and "WRONG" in line]


@pytest.mark.thorough
def test_the_wan_vae_at_its_real_size(with_decoder):
    pytest.importorskip("diffusers")
    status, out, _ = with_decoder("--decoder wan")
    assert status == 0 and "Wan VAE, random weights" in out and "ours, direct" in out


@pytest.mark.parametrize(
    "mistake, message",
    [
        ("--mean-steps 5", "mean steps must be in [1, 4]; got 5"),
        ("--timesteps 1000,500 --mean-steps 2.5", "mean steps must be in [1, 2]; got 2.5"),
        ("--timesteps 1000 --refresh", "needs a replay with fewer steps"),
        ("--shift 3", "need --timesteps"),
        ("--frames 9 --mean-steps 2", "only one chunk"),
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
    assert [run["mean_steps"] for run in report["runs"][2:]] == pytest.approx([2, 2, 4, 2, 2.5, 2.5], abs=0.06)
    assert [check["ok"] for check in report["checks"]] == [True] * 8
    assert all(f"\n{run['method']} " in str(report) for run in report["runs"][2:])

    monkeypatch.setitem(runs.BARE, "clean_pass", True)
    checks = measure(methods=["none:clean_pass=no"], **FEW)["checks"]
    assert [check["ok"] for check in checks] == [True, True, False, True]


@pytest.mark.parametrize("name", ["demo", "longlive"])
def test_the_first_row_is_what_generate_runs(hub, monkeypatch, name):
    """The first row runs the same passes as `generate`, and the same kind of decoder."""
    passes, run_pass = [], Runner.run
    monkeypatch.setattr(WanDecoder, "random", partial(WanDecoder.random, base_dim=4))
    monkeypatch.setattr(Runner, "run", lambda *x, **y: passes.append(rows_of(x[1:])) or run_pass(*x, **y))
    first_runs, measure_run = [], end_to_end.EndToEnd.measure
    monkeypatch.setattr(end_to_end.EndToEnd, "measure", lambda *x: first_runs.append(x) or measure_run(*x))

    pipe = Pipeline.from_pretrained(name, device=DEVICE, dtype=torch.float32)
    size = tuple(4 * pipe.preset.units.pixels for _ in "HW")
    report = measure(**FEW | {"model": name, "size": size, "frames": pipe.preset.units.video_frames(6)})
    assert str(report).split("\n\n")[1].splitlines()[1].startswith("default ")
    stage, run = first_runs[0]
    assert type(stage.decoder.codec) is type(pipe.codec)
    passes.clear()
    list(run.chunks())
    replayed = list(passes)
    passes.clear()
    pipe(run.prompt(), frames=6, size=(4, 4))
    assert passes == replayed


def rows_of(segments):
    return [segment.active.total if segment.active else segment.rows for segment in segments]


def test_a_replay_gives_the_first_chunk_every_step_and_no_verifier(workplace, monkeypatch):
    frames, score = [], ReplayedDepths.score
    monkeypatch.setattr(ReplayedDepths, "score", lambda self, draft: frames.append(draft.frame) or score(self, draft))
    replay = measure(**FEW)["runs"][1]
    assert (replay["mean_steps"], replay["clip_mean_steps"]) == pytest.approx((2, 3), abs=0.06)
    assert set(frames) == {3}


@pytest.mark.parametrize(
    "timesteps, steps, first",
    [("1000", [1, 1], 1), ("1000,500", [2, 1.7, 2], 2), ("1000,500 --first-timesteps 1000,750,500", [2, 1.7, 2], 3)],
)
@pytest.mark.parametrize("mode", ["--no-ablation", "--estimate --dtype bfloat16"])
def test_models_of_one_and_two_steps(bench, mode, timesteps, steps, first):
    status, out, _ = bench(f"--size 32x48 --frames 21 --json {mode} --timesteps {timesteps}")
    report = json.loads(out)
    assert status == 0 and len(report["timesteps"]) == steps[0]
    assert [run["mean_steps"] for run in report["runs"]] == pytest.approx(steps, abs=0.03)
    assert report["runs"][0]["clip_mean_steps"] == (first + steps[0]) / 2
    assert report["runs"][0]["ideal_long_video"] == 1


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
    pytest.importorskip("diffusers")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    decoders = end_to_end.EndToEnd(Workload(shape="small").pipeline(torch.device(DEVICE), torch.float32), None, "small")
    rows, errors = decoders.beside_others(SimpleNamespace(latents=[randn(1, 16, 2, 2, 2)]), 1, compiles=True)
    assert list(rows) == ["ours", "ours, direct", "diffusers", "diffusers, compiled"] and rows["ours"]["over_ours"] == 1
    assert len(errors) == 3 and 0 < min(errors) <= max(errors) < (1e-4 if DEVICE == "cpu" else 1e-2)


@pytest.mark.thorough
def test_a_world_models_picture_is_encoded_within_each_timed_clip(workplace, monkeypatch):
    pytest.importorskip("diffusers")
    monkeypatch.setattr(end_to_end, "CPU", torch.device("meta"))  # so that it decodes by default, as on a GPU
    encode, clock = WanVae.encode, [0.0]

    def slow_encode(*args):
        clock[0] += 1000
        return encode(*args)

    monkeypatch.setattr(WanVae, "encode", slow_encode)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0] + time.perf_counter()))
    world = {"model": None, "shape": "small-world", "layers": 1, "size": (16, 16), "frames": 13, "mean_steps": None}
    for row in measure(**FEW | world)["end_to_end"]["runs"]:
        assert row["stages"]["conditioning"]["share"] > 0.9 and row["fps"] < 13 / 1000 and row["first_frame_ms"] > 1e6
