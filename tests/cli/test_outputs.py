"""What counts as the same work, and what is left when work is cut short."""

import copy
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import ROOT, save_folder, status

from specforce import load_model
from specforce.jobs import rendering
from specforce.jobs.job import make_jobs, vbench_names
from specforce.jobs.journal import Journal
from specforce.jobs.rendering import interruptible_writer
from specforce.pipeline import mp4
from specforce.pipeline.media import read_video
from specforce.pipeline.method_spec import MethodSpec
from specforce.utils.files import claimed

GENERATE = "generate --size 16x16 --frames 9 --no-compare"
JOB = f"{GENERATE} --prompts prompts.txt"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prompts.txt").write_text("a red ball at noon\n")


def stamps():
    return {path.name: path.stat().st_mtime_ns for path in Path("videos").glob("0*")}


def stop_after_a_chunk(monkeypatch, number):
    def tracked(turns, *_):
        yield next(turns)
        signal.raise_signal(number)

    monkeypatch.setattr(rendering, "tracked", tracked)


def test_a_finished_job_refuses_other_work_and_names_it(demo, capsys):
    width = demo.model.config.dim
    lora = {"lora_A.weight": torch.randn(2, width), "lora_B.weight": 1e-3 * torch.randn(width, 2)}
    save_file({f"blocks.0.self_attn.q.{name}": x for name, x in lora.items()}, "lora.safetensors")
    Path("night.txt").write_text("a red ball at night\n")
    Path("more.txt").write_text("a red ball at noon\nwhite\n")
    assert status(f"{JOB} --timesteps 1000,500") == 0
    before = stamps()
    for change, message in {
        "--timesteps 1000,500 --lora lora.safetensors": "weights was",
        "--timesteps 1000,500 --seed 1": "seed was 0 and is now 1",
        "--timesteps 1000,500 --prompts night.txt": "at night",
        "": "schedule was",
    }.items():
        assert status(f"{JOB} {change}") == 2
        assert message in capsys.readouterr().err and stamps() == before
    assert status(f"{JOB} --timesteps 1000,500 --prompts more.txt") == 0
    assert len(stamps()) == 2 and before.items() < stamps().items()


def test_a_video_that_was_cut_short_is_made_whole(monkeypatch):
    pytest.importorskip("av")
    with monkeypatch.context() as patch:
        stop_after_a_chunk(patch, signal.SIGTERM)
        assert status(f"{JOB} --format mp4") == 143
    (video,) = Path("videos").glob("*.mp4")
    assert len(read_video(video, (16, 16))) == 3 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert status(f"{JOB} --format gif") == status(f"{JOB} --format mp4") == 0
    assert len(read_video(video, (16, 16))) == 9


@pytest.mark.parametrize("also_stopped", [False, True])
def test_a_failed_write_does_not_take_the_name(monkeypatch, also_stopped):
    pytest.importorskip("av")
    frames = torch.zeros(3, 16, 16, 3, dtype=torch.uint8)
    encoded = mp4._encoded

    def failing(frames, fps, first_frame, fragment):
        if first_frame:
            raise OSError("no space left")
        return encoded(frames, fps, first_frame, fragment)

    monkeypatch.setattr(mp4, "_encoded", failing)
    with pytest.warns(UserWarning, match="so far are in"), pytest.raises(OSError, match="no space"):  # noqa: SIM117
        with interruptible_writer(Path("w.mp4"), 8) as write:
            write(frames)
            write(frames)
            if also_stopped:
                raise KeyboardInterrupt
    (kept,) = Path().glob("w*")
    assert kept.name != "w.mp4" and len(read_video(kept, (16, 16))) == 3


def test_files_of_the_user_are_left_alone():
    assert status(f"{GENERATE} --frames 3 -o w.partial.gif") == 0
    clip = Path("w.partial.gif").read_bytes()
    assert status(f"{GENERATE} --video w.partial.gif -o w.gif") == 0
    assert Path("w.partial.gif").read_bytes() == clip
    assert sorted(os.listdir()) == ["prompts.txt", "w.gif", "w.partial.gif"]

    journal = Journal(Path("out.work"), {})
    journal.put("key", 1)
    Path("out.work/notes.json").write_text("{}")
    journal.remove()
    assert os.listdir("out.work") == ["notes.json"]
    Path("out.work/settings.json").write_text('{"mine": 1}')
    with pytest.raises(ValueError, match="must have the format"):
        Journal(Path("out.work"), {})
    assert Path("out.work/settings.json").read_text() == '{"mine": 1}'


def test_a_busy_folder_is_refused(capsys):
    Path("videos").mkdir()
    with claimed(Path("videos/.journal")):
        assert status(JOB) == 2
    assert "another call is writing" in capsys.readouterr().err and not os.listdir("videos")


def test_vbench_names_count_each_spelling():
    jobs = make_jobs([["A ball"], ["a ball"], ["A ball"]], 0, 3, 3)
    assert list(vbench_names(jobs, ignores_case=False).values()) == ["A ball-0", "a ball-0", "A ball-1"]
    with pytest.warns(UserWarning, match="ignores letter case"):
        names = list(vbench_names(jobs, ignores_case=True).values())
    assert len({name.casefold() for name in names}) == 3 and [name[-2:] for name in names] == ["-0", "-0", "-1"]


def test_a_finished_video_outlives_a_job_in_another_format():
    pytest.importorskip("av")
    assert status(f"{JOB} --format mp4") == 0
    (video,) = Path("videos").glob("*.mp4")
    video.write_text("edited")
    assert status(f"{JOB} --format gif") == 0
    before = stamps()
    assert status(f"{JOB} --format mp4") == status(f"{JOB} --format gif") == 0
    assert video.read_text() == "edited" and stamps() == before and len(before) == 2
    video.unlink()
    assert status(f"{JOB} --format mp4") == 0 and len(read_video(video, (16, 16))) == 9


SHIPPED = ROOT / "specforce/pipeline/weights"
READERS = {  # each flag that makes a command read a file, and that file
    "generate --verifier learned:in.safetensors": "in.safetensors",
    "generate --verifier training-free:refresh=in.safetensors": "in.safetensors",
    "generate --refresh in.safetensors": "in.safetensors",
    "generate --calibration c.json": "in.safetensors",
    "generate --method sdvg:0.5,drafter=folder": "folder/shard-1.safetensors",
    "generate --method atc:link.safetensors": "in.safetensors",
    "generate --prompt-embeds in.safetensors": "link.safetensors",
    "generate --decoder in.safetensors": "in.safetensors",
    "generate --lora in.safetensors --lora-strength 2": "in.safetensors",
    "generate a --model folder": "folder/shard-1.safetensors",
    "generate --image in.gif": "in.gif",
    "generate --video in.gif": "in.gif",
    "generate --verifier learned": SHIPPED / "demo/verifier.safetensors",
    "calibrate --mean-steps 2 --lora in.safetensors": "adapter_config.json",
    "calibrate --mean-steps 2 --poses poses.npy": "intrinsics.npy",
    "calibrate --mean-steps 2 --prompts prompts.txt": "prompts.txt",
    "train-verifier --weights in.safetensors": "in.safetensors",
    "train-predictor --base folder": "folder/shard-1.safetensors",
    "fit-refresh --lora folder": "folder/shard-1.safetensors",
    "bench --compare c.json": "c.json",
    "bench --estimate --model folder": "folder/config.json",
    "eval --image folder/report.png": "folder",
    "generate --prompts prompts.txt --video folder/00000-a.gif": "folder",
}


@pytest.mark.quick
@pytest.mark.parametrize("command", READERS)
def test_no_output_takes_the_place_of_an_input(command, capsys, monkeypatch):
    monkeypatch.setattr("specforce.cli.options.call", None)  # so that a missed one writes nothing
    Path("folder").mkdir()
    in_folder = (f"folder/{name}" for name in ("shard-1.safetensors", "config.json", "report.png", "00000-a.gif"))
    for name in ("in.safetensors", "in.gif", "adapter_config.json", "poses.npy", "intrinsics.npy", *in_folder):
        Path(name).write_text("the user's")
    Path("link.safetensors").symlink_to("in.safetensors")
    options = {"path": "in.safetensors", "epsilon": 1}
    calibration = {
        "format": "specforce-calibration",
        "version": 1,
        "width": "96",
        "name": "learned",
        "options": options,
    }
    Path("c.json").write_text(json.dumps(calibration))
    assert status(command, "-o", READERS[command]) == 2
    assert "would overwrite an input" in capsys.readouterr().err


def test_a_journals_key_follows_every_file_behind_a_method(demo, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copytree(SHIPPED / "demo-drafter", "drafter")
    Path("rewards.py").write_text("def keep(frames, prompt):\n    return [1]\n")
    spec = MethodSpec.parse("sdvg:0.5,drafter=drafter,reward=rewards:keep")
    keys = [spec.key]
    other = copy.deepcopy(load_model("drafter"))
    other.patch_out.weight.mul_(2)
    save_folder(other, tmp_path / "drafter")
    keys.append(spec.key)
    Path("rewards.py").write_text("def keep(frames, prompt):\n    return [0]\n")
    assert len({*keys, spec.key}) == 3 and spec.key == spec.key


def test_a_journal_notices_another_text_encoder(capsys):
    Path("base/text_encoder").mkdir(parents=True)
    for weights, code in (("one", 0), ("one", 0), ("two", 2)):
        Path("base/text_encoder/model.safetensors").write_text(weights)
        assert status(f"{JOB} --frames 3 --base base") == code
    assert "base was" in capsys.readouterr().err
