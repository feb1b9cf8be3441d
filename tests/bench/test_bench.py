"""`specforce bench` and its parts. Nothing here asserts a speed."""

import json
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from specforce.engine.noise import draw_noise
from specforce.pipeline.tiny_decoder import TinyDecoder, random_weights
from support import DEVICE, TINY, assert_near, naive_sampler, python, randn, save_folder
from torch.utils.flop_counter import FlopCounterMode

from specforce import Stream, Window, stream
from specforce.bench import end_to_end, kernel_cases, runs, timing
from specforce.bench.plain_sampler import plain_chunks
from specforce.bench.workload import PROMPT_ROWS, ReplayedDepths, chunk_flops, clustered_depths
from specforce.cli import main
from specforce.models.wan.network import random_model
from specforce.pipeline.decoding import decoded
from specforce.pipeline.media import video_writer


@pytest.fixture
def bench(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_folder(model, tmp_path / "wan")

    def run(arguments):
        weights = "" if "--shape" in arguments else "--model wan"
        status = main(f"bench {weights} --repeats 1 --dtype float32 {arguments}".split())
        return status, *capsys.readouterr()

    return run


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


def test_the_ideal_counts_the_flops_that_are_really_done(model):
    depths, window = clustered_depths(2, (2, 8, 2, 3), 2), Window(2, 1, 5)
    options = {"frames": 8, "size": (4, 6), "window": window, "verifier": ReplayedDepths(depths), "graphs": False}
    chunks = stream(model, randn(2, PROMPT_ROWS, 10), **options)
    assert torch.equal(next(chunks).depths.cpu(), depths[:, :2])  # it also pays for the prompt and the timesteps
    for expected in chunk_flops(TINY, window, depths)[1:]:
        with FlopCounterMode(display=False) as counter:
            next(chunks)
        assert sum(counter.get_flop_counts()["Wan"].values()) == expected


def test_the_report_states_its_units_and_derives_its_figures(bench, monkeypatch, tmp_path):
    time_next = timing.time_next
    monkeypatch.setattr(timing, "time_next", lambda *args: (0.5, time_next(*args)[1]))
    status, out, _ = bench("--size 32x48 --batch 2 --json --plot fps.svg --profile trace.json")
    report = json.loads(out)
    assert status == 0 and (report["latent_frames"], report["video_frames"], report["pixels"]) == (21, 81, [32, 48])
    assert report["counted"] | {"decoding": False, "clean_pass": True, "warm_up": False} == report["counted"]
    for run in report["runs"]:
        assert run["fps"] == {"whole_clip": 2 * 81 / 3.5, "full_window": 2 * 12 / 0.5}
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
    assert {"chunk 6", "step 4", "pass: 36 clean rows + 36 rows"} <= names


def test_saved_depths_set_the_shape_and_a_wrong_result_fails(bench, monkeypatch):
    save_file({"depths": torch.full((1, 6, 2, 3), 3, dtype=torch.uint8), "latents": torch.ones(1)}, "saved.safetensors")
    status, out, _ = bench("--depths saved.safetensors --no-ablation")
    assert status == 0 and "21 video frames (6 latent) at 32x48" in out and "3.00 steps" in out
    assert "full window" not in out and "WRONG" not in out
    assert bench("--depths saved.safetensors --size 64x64")[0] == 2

    monkeypatch.setattr(runs, "plain_chunks", lambda *args: (1.01 * latents for latents in plain_chunks(*args)))
    status, out, _ = bench("--depths saved.safetensors --no-ablation")
    assert status == 1 and "WRONG" in out


@pytest.mark.parametrize("stopped_in, repeats", [("a repeat", 1), ("the profile", 2)])
def test_an_interrupted_run_keeps_its_checked_figures(bench, monkeypatch, stopped_in, repeats):
    time_next = timing.time_next

    def interrupt(*args):
        raise KeyboardInterrupt

    def until_the_first_speeds(*args):
        return (interrupt if "runs" in json.loads(Path("report.json").read_text()) else time_next)(*args)

    monkeypatch.setattr(timing, "kernel_split", interrupt)
    if stopped_in == "a repeat":
        monkeypatch.setattr(timing, "time_next", until_the_first_speeds)
    assert bench("--size 32x48 --frames 21 --repeats 2 --no-ablation -o report.json")[0] == 130
    report = json.loads(Path("report.json").read_text())
    assert not report["complete"] and "kernels" not in report and report["cold_start_s"] > 0
    assert [run["repeats"] for run in report["runs"]] == [repeats] * 3
    assert [check["ok"] for check in report["checks"]] == [True] * 3


def test_a_wrong_repeat_is_not_hidden_by_a_right_one(bench, monkeypatch):
    def wrong_at_first(*args):
        scale = 1 if "runs" in json.loads(Path("report.json").read_text()) else 1.01
        return (scale * latents for latents in plain_chunks(*args))

    monkeypatch.setattr(runs, "plain_chunks", wrong_at_first)
    status, out, _ = bench("--size 32x48 --frames 21 --repeats 2 --no-ablation -o report.json --json")
    assert status == 1
    assert json.loads(out) == json.loads(Path("report.json").read_text()) and json.loads(out)["complete"]


@pytest.fixture
def with_decoder(bench, tmp_path):
    save_folder(random_model(replace(TINY, in_dim=16, out_dim=16)), tmp_path / "wide")
    return lambda more: bench(f"--model wide --size 16x16 --frames 21 --mean-steps 1 --no-ablation {more}")


def test_end_to_end_figures_on_a_made_up_clock(with_decoder, monkeypatch):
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
    monkeypatch.setattr(end_to_end, "time", timing.time)
    monkeypatch.setattr(Stream, "__next__", lambda self: taking(5, lambda chunk: chunk)(next_chunk(self)))
    monkeypatch.setattr(runs, "plain_chunks", lambda *args: map(taking(5, torch.clone), plain_chunks(*args)))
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
    assert status == 0 and "first frame, ms" in out and "decoder: taew2_1.safetensors; no MP4 encoding" in out

    def mirrored(*args):
        return (replace(chunk, frames=chunk.frames.flip(3)) for chunk in decoded(*args))

    monkeypatch.setattr(end_to_end, "decoded", mirrored)
    status, out, _ = with_decoder("--decoder tiny")
    assert status == 1 and [line for line in out.splitlines() if "end to end" in line and "WRONG" in line]


@pytest.mark.thorough
def test_the_wan_vae_at_its_real_size(with_decoder):
    pytest.importorskip("diffusers")
    status, out, _ = with_decoder("--decoder wan")
    assert status == 0 and "decoder: Wan VAE, random weights" in out


@pytest.mark.parametrize(
    "mistake, message",
    [
        ("--mean-steps 5", "mean steps must be in [1, 4]; got 5"),
        ("--repeats 0", "--repeats must be at least 1"),
        ("--batch 0", "--batch must be at least 1"),
        ("--layers 2", "--layers changes a random --shape"),
        ("--plot fps.gif", "--plot must end in"),
        ("--profile nowhere/trace.json", "a folder that exists"),
        ("--size 160000x160000", "GB free"),
        ("-o report.txt", "--output must end in .json"),
        ("-o wan/config.json", "overwrite an input"),
        ("-o same.json --profile same.json", "must be different files"),
        ("--decoder tiny", "latents of 16 channels; this model's have 3"),
        ("--shape small --decoder tinny", "wan, tiny or a TAEHV file; got tinny"),
        ("--shape small --decoder wan/diffusion_pytorch_model.safetensors", "is not taew2_1"),
    ],
)
def test_mistakes(bench, mistake, message):
    status, out, error = bench(mistake)
    assert (status, out, error.count("\n")) == (2, "", 1) and message in error


def test_cases_have_stable_ids_seeded_inputs_and_checks_that_fail():
    cases = {case.id: case for case in kernel_cases()}
    attention = cases["active_attention/wan-1.3b/100"]
    assert (len(cases), attention.flops, attention.bytes) == (99, 4 * 4680 * 18720 * 1536, 4 * 1536 * (4680 + 18720))
    for case in kernel_cases("small"):
        inputs, again = case.inputs(DEVICE), case.inputs(DEVICE)
        assert all(torch.equal(x, again[name]) for name, x in inputs.items() if torch.is_tensor(x))
        expected = case.reference(inputs)
        outputs = case.run(inputs, "torch")
        case.check(outputs, expected)
        with pytest.raises(AssertionError, match=case.id):
            case.check([torch.zeros_like(outputs[0]), *outputs[1:]], expected)


def test_cases_import_without_a_test_framework():
    script = "import sys; sys.modules.update(pytest=None, scipy=None); from specforce.bench import kernel_cases"
    assert python("-c", f"{script}; print(len(kernel_cases()))").stdout == "99\n"
