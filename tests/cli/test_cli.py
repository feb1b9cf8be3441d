import json
import re

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import DEVICE, ROOT, python, save_folder, status, thorough

from specforce import generate
from specforce.cli import COMMANDS
from specforce.cli.options import Parser
from specforce.jobs import write_videos
from specforce.verifiers import TrainingFree

GENERATE = "generate --model wan --prompt-embeds prompt.safetensors --size 64x96 --frames 21 --dtype float32"
GENERATE += " --timesteps 1000,750,500,250 --window 3,3,12"


@pytest.fixture
def prompt(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_folder(model, tmp_path / "wan")
    save_file({"anything": torch.randn(5, 10)}, "prompt.safetensors")
    return load_file("prompt.safetensors")["anything"][None].to(DEVICE)


@pytest.mark.parametrize("backend", ["torch", thorough("triton")])
def test_generate_saves_what_the_api_gives(model, prompt, backend, capsys):
    # A GPU draws other noise than a CPU, and one seed in three commits the whole second chunk at its first step.
    for seed in range(3, 30):
        expected = generate(model, prompt, frames=6, size=(8, 12), seed=seed, verifier=TrainingFree(0.97, 0.8))
        if expected.mean_steps > 2.5:
            break
    assert status(f"{GENERATE} --redundancy 0.97 --stability 0.8 --seed {seed} --backend {backend} --json") == 0
    report, saved = json.loads(capsys.readouterr().out), load_file("latents.safetensors", DEVICE)
    assert torch.allclose(saved["latents"], expected.latents, atol=1e-4) and saved["depths"].eq(expected.depths).all()
    assert 2.5 < report["mean_steps"] == expected.mean_steps < 4
    assert (report["video_frames"], report["latent_frames"], report["fps"]) == (21, 6, 21 / report["seconds"])
    assert report["backend"].startswith(backend) and safe_open("latents.safetensors", "pt").metadata()["version"] == "1"


@pytest.mark.quick
def test_generate_prints_steps_and_speed(prompt, capsys):
    assert status(f"{GENERATE} --verifier None --window 3,0,ALL") == 0
    printed = capsys.readouterr().out
    assert "mean steps 4.00" in printed and "decoding not counted" in printed
    assert status(f"{GENERATE} --budget 0.5,0.25,0.25 --no-graphs") == 0
    assert "mean steps 3.00" in capsys.readouterr().out  # four in the first chunk, two in the second


@pytest.mark.parametrize(
    "mistake, message",
    [
        ("--frames 20", "such as 9 or 21; got 20"),
        ("--size 60x100", "multiples of 16, such as 64x96"),
        ("--size 832*480", "480x832 for 832 wide, or 832x480"),
        ("--size 160000x160000", "GB free"),
        ("--window 3,3,3", "room for a chunk"),
        ("--model nowhere", "a file, a folder or one of "),
        ("--prompt-embeds wan/config.json", "not a whole safetensors file"),
        ("--prompt-embeds wan/diffusion_pytorch_model.safetensors", "a tensor named prompt_embeds"),
        ("-o nowhere/out.safetensors", "a folder that exists"),
        ("-o out.avi", "must end in .gif, .mp4, .safetensors"),
        ("-o prompt.safetensors", "overwrite an input"),
        ("--device tpu", "device must be like"),
        ("--verifier none --stability 1", "needs the training-free verifier"),
        ("--redundancy nan", "got NaN"),
    ],
)
def test_a_mistake_is_one_line_and_loses_nothing(prompt, tmp_path, capsys, mistake, message):
    (tmp_path / "latents.safetensors").write_text("earlier work")
    assert status(f"{GENERATE} {mistake}") == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert (tmp_path / "latents.safetensors").read_text() == "earlier work" and len(list(tmp_path.iterdir())) == 3


@pytest.mark.thorough
def test_a_new_process_under_an_ascii_locale(tmp_path):
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONPATH": str(ROOT)}
    (tmp_path / "p.txt").write_text("red \u2014 ball", "utf-8")
    script = """
import os, specforce.cli as cli
small = "generate --device cpu --size 16x16 --frames 3".split()
dash = os.fsdecode(b"red \\xe2\\x80\\x94 ball")
for more in ([dash, "-o", dash + ".gif"], ["--prompts", "p.txt"], [os.fsdecode(b"caf\\xe9")], ["--backend", "triton"]):
    print("status", cli.main(small + more))
"""
    result = python("-c", script, cwd=tmp_path, **locale)
    assert [line[-1] for line in result.stdout.splitlines() if line.startswith("status")] == list("0022"), result.stderr
    bad_text, no_triton = result.stderr.splitlines()
    assert "locale" in bad_text and "TRITON_INTERPRET=1" in no_triton


@pytest.mark.quick
@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command, capsys):
    assert status(f"{command} --help") == 0
    assert f"specforce {command}" in capsys.readouterr().out.partition("example:")[2]


@pytest.mark.quick
@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_a_short_usage_and_then_the_most_used_flags(command, capsys):
    assert status(f"{command} --help") == 0
    text = capsys.readouterr().out
    usage = text.partition("\n\n")[0]
    assert usage.startswith(f"usage: specforce {command} ") and "\n" not in usage and len(usage) <= 120
    headings = re.findall(r"^(\S.*):$", text, re.MULTILINE)
    assert headings[0] == "most used" and "options" not in headings


@pytest.mark.quick
@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_has_help_that_stands_alone(command):
    module = COMMANDS[command]
    parser = Parser(command, most_used=module.MOST_USED)
    module.add_arguments(parser)
    for action in parser._actions:
        assert action.help and not re.match(r"(or|and|of|for|in|its|default)\b", action.help), action.dest
    most_used = parser.section("most used")._group_actions
    assert 1 <= len(most_used) <= 10
    assert set(module.MOST_USED) <= {flag for action in most_used for flag in action.option_strings}


@pytest.mark.thorough  # .ci/packaging runs it on the wheel
def test_doctor_checks_the_triton_kernels_without_the_tests_patches():
    result = python("-m", "specforce", "doctor", "--json", interpret=DEVICE == "cpu")
    report = json.loads(result.stdout)
    assert result.returncode == 0 and report["backends"]["triton"]["runs"]
    assert sum(check["backend"] == "triton" and check["ok"] for check in report["checks"]) >= 22


@pytest.mark.thorough
def test_doctor_finds_a_wrong_kernel(monkeypatch, capsys):
    monkeypatch.setattr("specforce.ops.rms_norm", lambda x, weight, backend: x * weight)
    assert status("doctor") == 1
    failures = [line.split()[:2] for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert failures == [["rms_norm", "torch"], ["rms_norm", "triton"]]


@pytest.mark.quick
def test_a_command_is_a_function_whose_headline_counts_decoding(demo, tmp_path):
    output = tmp_path / "two.gif"
    report = write_videos(demo, [["red", "white"]], output, method="training-free:budget=2", frames=6, size=(16, 16))
    assert output.is_file() and report["later_mean_steps"] == pytest.approx(2, abs=0.03)
    assert report["counts_decoding"] == {"end_to_end_fps": True, "fps": False}
    speeds = [line.partition(":")[0] for line in str(report).splitlines() if "FPS" in line]
    assert speeds == ["end to end, decoding counted", "decoding not counted"]


def test_a_checkpoint_without_a_window_names_the_flags_that_settle_it(prompt, capsys):
    assert status(GENERATE.removesuffix(" --window 3,3,12")) == 2
    error = capsys.readouterr().err
    assert "--window" in error and "--timesteps" in error
    assert status(f"{GENERATE} --timesteps 1000,500 --verifier none") == 0 and not capsys.readouterr().err
