"""`calibrate`, the training commands and `eval`, on the demo at a small size; and their measures."""

import csv
import json
import os
import sys
import types
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from scipy.stats import mannwhitneyu, sem
from support import DEVICE, WORLD, assert_near, randn, status

from specforce import Window, generate
from specforce.engine.auxiliary import model_identity
from specforce.evaluation import metrics
from specforce.evaluation.calibrator import solve
from specforce.evaluation.comparison import Comparison, even_depths
from specforce.jobs.runner import JobRunner
from specforce.learning import training
from specforce.learning.head import auroc
from specforce.learning.predictor import _Recording, predict
from specforce.methods.predictors import Predictor
from specforce.models.families import random_model
from specforce.pipeline.method_spec import MethodSpec
from specforce.sampling.generate import Result
from specforce.verifiers import FixedDepths
from specforce.world import Camera, Scene, poses_from_actions

SMALL = "--size 24x24 --frames 9 --dtype float32 --json"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    monkeypatch.delitem(sys.modules, "judge", raising=False)

    def run(line, *more):
        code, printed = status(f"{line} {SMALL}", *more), capsys.readouterr()
        assert code == 0, printed.err
        return json.loads(printed.out)

    return run


def kill_at(monkeypatch, owner, name, call):
    """Interrupt the given call of a function, and return the list of its calls."""
    calls, function = [], getattr(owner, name)

    def counted(*args, **kwargs):
        calls.append(args)
        if len(calls) == call:
            raise KeyboardInterrupt
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.mark.quick
def test_measures_match_other_libraries():
    theirs = pytest.importorskip("skimage.metrics")
    a = torch.randint(256, (2, 20, 24, 3), dtype=torch.uint8)
    b = (a * 0.8 + 30 * torch.rand(a.shape)).byte()
    x, y = a[1].numpy() / 255, b[1].numpy() / 255
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1, "channel_axis": 2}
    assert float(metrics.ssim(a, b)[1]) == pytest.approx(theirs.structural_similarity(x, y, **options), abs=1e-5)
    assert float(metrics.psnr(a, b)[1]) == pytest.approx(theirs.peak_signal_noise_ratio(x, y), abs=1e-4)
    assert metrics.psnr(a, a).tolist() == [120, 120] and metrics.ssim(a, a).tolist() == [1, 1]

    scores, positive = torch.randint(9, (200,)).float(), torch.rand(200) < 0.3
    wins = mannwhitneyu(scores[positive], scores[~positive]).statistic
    assert auroc(scores, positive) == pytest.approx(wins / positive.sum() / (~positive).sum())
    assert metrics.estimate([1, 4, None, 6])["error"] == pytest.approx(sem([1, 4, 6]))
    assert metrics.drift(torch.tensor([1, 3, 5, 7, 99]), 1) == 2 and metrics.drift(torch.ones(3), 1) is None


@pytest.mark.quick
def test_the_search_and_the_baselines_cost():
    assert solve(lambda x: 1 + 3 / (1 + 2**x), 1.7, known := {}) == pytest.approx(1.716, abs=0.06) and len(known) < 8
    assert solve(lambda x: 3 if x < -1 else 2, 2.8, {}) < -1
    result = Result(torch.ones(1), torch.tensor([4, 1, 2, 2, 1, 3, 1, 1, 2, 2, 2]).view(1, -1, 1, 1), chunk=1)
    depths = even_depths(result, 0).flatten().tolist()
    assert depths[0] == 4 and sorted(depths[1:]) == [1] * 3 + [2] * 7


@pytest.mark.parametrize(
    "spec, wanted", [("training-free", "--mean-steps 2.2"), ("motioncache:schedule=Fxxx", "--full 8.4")]
)
def test_generate_takes_what_calibrate_finds_after_a_kill(command, monkeypatch, spec, wanted):
    line, calls = f"calibrate --method {spec} {wanted} --videos 1 --seed 7", kill_at(monkeypatch, JobRunner, "run", 3)
    assert status(f"{line} {SMALL}") == 130
    found = command(line)
    assert len({repr(call[1:]) for call in calls}) == len(calls) - 1 and os.listdir() == ["calibration.json"]
    Path("calibration.json").write_text(Path("calibration.json").read_text(), "utf-8-sig", newline="\r\n")
    made = command("generate --calibration calibration.json --seed 7 -o out.safetensors")
    assert made["later_mean_steps"] == pytest.approx(found["steps"]) == pytest.approx(2.2, abs=0.05)


def test_a_calibration_file_runs_no_code(command, demo, capsys):
    Path("judge.py").write_text("open('imported', 'w')\ndef keep(frames, prompt):\n    return [1]\n")
    spec = MethodSpec.parse("sdvg:0.5,reward=judge:keep")
    header = {"format": "specforce-calibration", "version": 1, **model_identity(demo.model, "demo")}
    Path("c.json").write_text(json.dumps(header | {"name": spec.name, "options": spec.options}))
    assert status("generate --calibration c.json") == 2 and not Path("imported").exists()
    assert "may not run code" in capsys.readouterr().err
    assert command("generate --calibration c.json --method sdvg:reward=judge:keep")["full_passes"] == 4


def test_a_failed_job_does_not_block_its_correction(command):
    Path("prompts.txt").write_text("red")
    assert status(f"generate --prompts prompts.txt --budget 0.5 {SMALL}") == 2
    assert command("generate --prompts prompts.txt --budget 0.5,0,0")["later_mean_steps"] == 1.5


def test_a_mean_needs_no_calibration(command):
    assert command("generate --mean-steps 2 --verifier learned")["later_mean_steps"] == pytest.approx(2, abs=0.02)


@pytest.mark.thorough
def test_a_killed_training_ends_with_the_same_head(command, monkeypatch):
    line = "train-verifier --videos 3 --updates 25 --batch 2 --on-policy --epsilon 0.1"
    report = command(f"{line} -o whole.safetensors")
    assert report["auroc"]["1"]["0.24"] > 0.7 and list(report["auroc"]["3"]) == ["0.2", "0.24", "0.28"]
    monkeypatch.setattr(training, "SAVE_EVERY", 0)
    calls = kill_at(monkeypatch, torch.optim.Adam, "step", 9)
    assert status(f"{line} {SMALL}") == 130 and status(f"{line} {SMALL} --rate 1") == 2
    command(line)
    whole, resumed = load_file("whole.safetensors"), load_file("verifier.safetensors")
    assert len(calls) == 51 and all(
        torch.allclose(whole[name], resumed[name], atol=2e-3 * (DEVICE == "cuda")) for name in whole
    )


def test_training_sees_the_predictor_that_a_rollout_runs():
    model = random_model(WORLD, device=DEVICE)
    predictor, outputs = Predictor(WORLD, "atc-last-frame").requires_grad_(False).to(DEVICE), []
    hook = predictor.register_forward_hook(lambda *call: outputs.append(call[2]))
    method, scene = (
        _Recording(predictor, schedule="FPPP"),
        Scene(randn(1, 5, 8, 4, 4), Camera(poses_from_actions("left 28"))),
    )
    generate(model, randn(1, 3, 10), window=Window(2, 1, 5), conditioning=scene, method=method)
    hook.remove()
    for sample, output in zip(method.samples, outputs, strict=True):
        assert_near(predict(predictor, model, {name: x.to(DEVICE) for name, x in sample.items()}), output, 5e-3)
    assert len(outputs) == 9


def test_a_trained_predictor_runs(command):
    losses = command("train-predictor --kind atc-chunk --videos 2 --updates 20 --batch 1 --rate 3e-3 --own-rounds 1")[
        "held_out_loss"
    ]
    assert losses["untrained"] / 2 > max(losses["supervised"], losses["own rollouts, round 1"])
    assert command("generate --method atc:predictor.safetensors,schedule=FPPP")["cheap_passes"] == 6


@pytest.mark.thorough
def test_eval(command, demo, monkeypatch):
    Path("prompts.txt").write_text("a red ball\na white box at night\na red ball\n")
    Path("judge.py").write_text("def brightness(frames, prompt):\n    return frames.float().mean((1, 2, 3))\n")
    network = types.SimpleNamespace(to=lambda device: lambda x, y, normalize: (x - y).abs().mean((1, 2, 3)))
    monkeypatch.setitem(sys.modules, "lpips", types.SimpleNamespace(LPIPS=lambda **_: network))
    line = "eval --prompts prompts.txt --mean-steps 2 --calibration-videos 1 --refresh no"
    line += " --quality judge:brightness --lpips --format gif --side-by-side 1"
    line += " --verifier training-free --method naive:schedule=FF-- --method sdvg:0.5 --method none:clean_pass=no"
    calls = kill_at(monkeypatch, Comparison, "__call__", 2)
    assert status(f"{line} {SMALL} --size 16x16") == 130
    report = command(line, "--size", "16x16")
    rows = report["rows"]
    assert len(calls) == 7 and len(rows) == 11 and report == json.loads(Path("eval/report.json").read_text())
    assert rows["none:clean_pass=no"]["error"]["mean"] is None and rows["none:clean_pass=no"]["psnr"]["mean"] < 60
    assert all(0 < row["end_to_end_fps"]["mean"] < row["fps"]["mean"] for row in rows.values())
    assert rows["random depths @2"]["steps"] == rows["training-free @2"]["steps"]
    assert [rows["every step"][name]["mean"] for name in ("psnr", "ssim", "lpips", "speed_up")] == [120, 1, 0, 1]

    assert list(rows)[7:] == ["best uniform 1", "best uniform 2", "best uniform 3", "chunk-wise @2"]
    assert rows["best uniform 2"]["error_over_best"]["mean"] == 1
    assert report["policies"]["chunk-wise @2"].startswith("training-free:share=0.7,")

    options = {"size": (8, 8), "seed": 1}
    dense, errors = demo("a white box at night", frames=9, verifier=None, **options), []
    for start in (3, 6):
        given = {"initial_latents": dense.latents[:, :, :start], "frames": start + 3, "verifier": FixedDepths(2)}
        got, want = (
            demo("a white box at night", **given, **options).latents[:, :, start:],
            dense.latents[:, :, start : start + 3],
        )
        errors.append(float((got - want).square().mean().sqrt() / want.std()))
    two = report["videos"][1]["rows"]["naive:schedule=FF--"]
    assert two["error"] == pytest.approx(sum(errors) / 2, 1e-3) == two["uniform_error"] and two["full_passes"] == 8
    assert report["videos"][1]["rows"]["every step"]["brightness"] == pytest.approx(
        float(dense.frames[:, 3:].float().mean()), 1e-4
    )

    assert sorted(os.listdir("eval/videos/every step")) == [
        "a red ball-0.gif",
        "a red ball-1.gif",
        "a white box at night-0.gif",
    ]
    assert (
        os.listdir("eval/side-by-side/training-free @2") == ["a red ball-0.gif"]
        and Path("eval/report.png").stat().st_size
    )
    with open("eval/report.csv") as file:
        assert [(row["row"], float(row["ssim"])) for row in csv.DictReader(file)] == [
            (name, row["ssim"]["mean"]) for name, row in rows.items()
        ]


@pytest.mark.parametrize(
    "line, message",
    [
        ("generate dog", "colours red, yellow"),
        ("generate --method cache", "one of atc, channel-variance"),
        ("generate --method teacache:x", "threshold=NUMBER"),
        ("generate --method teacache", "calibrate"),
        ("generate --method reuse:FxF", "such as FRRF"),
        ("generate --method reuse --mean-steps 2", "token-wise verifier"),
        ("generate --mean-steps 5", "in [1, 4]"),
        ("generate red white yellow --frames 6", "switch points"),
        ("generate --frames endless", "must be a length"),
        ("generate --frames 30000", "write an .mp4"),
        ("generate --actions random", "for a world model"),
        ("generate --model longlive", "needs a prompt"),
        ("calibrate --method reuse --full 9", "no threshold left"),
        ("eval --frames 3", "two chunks"),
        ("eval --mean-steps 7", "at most the schedule's 4"),
        ("eval --quality math:nothing", "module:function"),
        ("eval --quality math:sin --quality cmath:sin", "a column already"),
        ("train-verifier --updates 0", "at least 1"),
        ("fit-refresh --mean-steps 4", "at most 3.9"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(command, capsys, line, message):
    assert status(line) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1 and not os.listdir()


@pytest.mark.quick
def test_a_method_spec_survives_its_text():
    spec = MethodSpec.parse(" Training_Free : 0.123456789, Chunk-Wise=Yes,clean_pass=off")
    assert spec.options == {"redundancy": 0.123456789, "chunk_wise": True, "clean_pass": False}
    assert MethodSpec.parse(str(spec)) == spec
