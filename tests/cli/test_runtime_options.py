"""`--attention` reaches every rollout of every command, and a command does its slow steps once."""

import json
from pathlib import Path

import pytest
from support import status

from specforce.engine import arguments
from specforce.jobs.journal import Journal
from specforce.jobs.runner import JobRunner
from specforce.ops.attention.registry import KERNELS
from specforce.pipeline import Pipeline, demo

SMALL = "--size 16x16 --frames 6 --dtype float32"
COMMANDS = {
    "generate": f"generate red {SMALL} -o out.safetensors",
    "calibrate": f"calibrate {SMALL} --mean-steps 3 --method taylorseer --videos 1",
    "eval": f"eval {SMALL} --method none --videos 1 --calibration-videos 1 --mean-steps 2 --format none",
    "train-verifier": f"train-verifier {SMALL} --videos 1 --updates 1 --batch 1",
    "train-predictor": f"train-predictor {SMALL} --videos 1 --updates 1 --batch 1",
    "fit-refresh": f"fit-refresh {SMALL} --videos 1",
    "bench": "bench --device cpu --layers 1 --size 16x16 --frames 9 --repeats 1 --no-ablation --decoder none",
}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_rollout_gets_the_attention_kernel(command, monkeypatch, capsys):
    monkeypatch.setitem(KERNELS, "mine", KERNELS["torch"]._replace(name="mine"))
    resolve_kernels = arguments.resolve_kernels
    used = set()

    def watched(model, backend, attention):
        kernels = resolve_kernels(model, backend, attention)
        if backend != "torch":  # which is bench's reference
            used.add(kernels.attention.name)
        return kernels

    monkeypatch.setattr(arguments, "resolve_kernels", watched)
    assert status(f"{COMMANDS[command]} --attention Mine --json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report.get("setting", report)["attention"] == "mine"
    assert used == {"mine"}


@pytest.mark.parametrize("command", ["generate", "bench"])
def test_a_kernel_that_cannot_run_is_refused(command, monkeypatch, capsys):
    broken = KERNELS["torch"]._replace(name="mine", problem=lambda q, k, v: "it needs another GPU")
    monkeypatch.setitem(KERNELS, "mine", broken)
    assert status(f"{COMMANDS[command]} --attention mine") == 2
    assert capsys.readouterr().err == f"specforce {command}: attention='mine' cannot run: it needs another GPU\n"


def test_a_journal_is_not_resumed_with_another_kernel(capsys):
    Path("prompts.txt").write_text("red")
    command = f"generate {SMALL} --prompts prompts.txt --format safetensors"
    assert status(f"{command} --attention torch") == 0
    assert "attention torch" in capsys.readouterr().out
    assert status(command) == 2
    assert "attention was torch and is now auto" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["generate", "bench"])
def test_reports_state_the_models_precision(command, capsys):
    assert status(f"{COMMANDS[command]} --precision FP8 --json") == 0
    assert json.loads(capsys.readouterr().out)["precision"] == "fp8"


def test_a_predictor_is_not_trained_on_fp8(capsys):
    assert status(f"{COMMANDS['train-predictor']} --precision fp8") == 2
    assert "--precision fp8" in capsys.readouterr().err


def test_a_journal_without_a_precision_is_native(tmp_path):
    Journal(tmp_path, {}).put("a video", 1)
    assert Journal(tmp_path, {"precision": "native"}).get("a video") == 1
    with pytest.raises(ValueError, match="precision was native and is now fp8"):
        Journal(tmp_path, {"precision": "fp8"})


def test_a_video_to_continue_is_encoded_once(monkeypatch, capsys):
    pytest.importorskip("av")
    assert status("generate --size 16x16 --frames 3 --no-compare -o start.mp4") == 0
    encode = demo.FoldedPixels.encode
    calls = []

    def counted(codec, pixels, state):
        calls.append(pixels.shape[2])
        return encode(codec, pixels, state)

    monkeypatch.setattr(demo.FoldedPixels, "encode", counted)
    Path("prompts.txt").write_text("red\nwhite\n")
    capsys.readouterr()
    options = "--size 16x16 --verifier naive:1 --format safetensors --json"
    assert status(f"generate --video start.mp4 --prompts prompts.txt {options}") == 0
    assert json.loads(capsys.readouterr().out)["latent_frames"] == 3 + Pipeline.from_pretrained("demo").frames
    assert calls == [3]


def test_a_jobs_settings_reach_its_request():
    pipe = Pipeline.from_pretrained("demo")
    runner = JobRunner(pipe, frames=6, new_sink=True, relative=True, backend="torch", graphs=False)
    (job,) = runner.jobs(["a red ball"], 0, 1)
    request = runner.request(job)
    assert (request.config.keep_sink, request.config.backend, request.config.graphs) == (False, "torch", False)
    assert request.layout.window.relative
