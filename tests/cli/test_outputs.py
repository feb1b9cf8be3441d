"""What counts as the same work, and what is left when work is cut short."""

import copy
import os
import signal
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from specforce.models.auxiliary import check_identity, model_identity
from support import status

from specforce.cli import rendering
from specforce.cli.partial_video import interruptible_writer
from specforce.jobs.job import make_jobs, vbench_names
from specforce.jobs.journal import Journal
from specforce.pipeline import mp4
from specforce.pipeline.media import read_video
from specforce.utils.description import signs_digest, weights_digest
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


def test_digests_cover_every_weight(model):
    identity = model_identity(model, "tiny")
    before = weights_digest(model)
    with warnings.catch_warnings(action="error"):
        for dtype in (torch.bfloat16, torch.float16):
            check_identity("a head", identity, copy.deepcopy(model).to(dtype))
    other = copy.deepcopy(model)
    assert weights_digest(other) == before
    other.blocks[0].q_norm.mul_(1.001)
    assert weights_digest(other) != before and signs_digest(other) == identity["signs"]
    other.blocks[0].qkv.weight[0, 0] *= -1
    with pytest.warns(UserWarning, match="whose weights differ"):
        check_identity("a head", identity, other)


def test_an_mp4_is_playable_after_every_write():
    av = pytest.importorskip("av")
    frames = torch.arange(0, 220, 20, dtype=torch.uint8).view(-1, 1, 1, 1).repeat(1, 16, 32, 3)
    with mp4.mp4_writer(Path("open.mp4"), 16) as write:
        for start, end in ((0, 1), (1, 6), (6, 11)):
            write(frames[start:end])
            assert (read_video("open.mp4", (16, 32)).int() - frames[:end]).abs().max() <= 3
            with av.open("open.mp4") as file:
                assert file.duration == end * 1_000_000 // 16
                assert [frame.time for frame in file.decode(video=0)] == [i / 16 for i in range(end)]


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
