"""The files that the releases wrote still open and resume, with the values that they got."""

import hashlib
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import stored
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from stored import FIRST, SECOND, THIRD

from specforce.bench import comparing, tables
from specforce.jobs.environment import device_name
from specforce.jobs.journal import Journal
from specforce.ops.tuning import load_table
from specforce.utils.report import Report

CPU = torch.device("cpu")

pytestmark = pytest.mark.filterwarnings("error:.*whose weights differ")  # the model's fingerprint is a format too


def read(path):
    return json.loads(Path(path).read_text())


def assert_same_tensors(path, released):
    torch.testing.assert_close(load_file(path), load_file(released), atol=2e-4, rtol=2e-3)
    assert safe_open(released, "pt").metadata().items() <= safe_open(path, "pt").metadata().items()


@pytest.fixture(params=[FIRST, SECOND, THIRD], ids=lambda folder: folder.name)
def files(request):
    return request.param


@pytest.fixture
def unfinished(files, tmp_path, monkeypatch):
    """The test runs among the release's interrupted work, and journals stay after a command ends."""
    shutil.copytree(files / "unfinished", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Journal, "remove", lambda journal: None)


def resume(name):
    """The command's report, and the names of the journal's files that it rewrote and that it added."""
    journal = Path(stored.JOURNALS[name])
    before = {file.name: file.stat().st_mtime_ns for file in journal.iterdir()}
    command = stored.COMMANDS[name]
    if name == "calibrate":
        command += " --verifier training-free"
    report = stored.run(command)
    after = {file.name: file.stat().st_mtime_ns for file in journal.iterdir()}
    rewritten = {file for file in before if after[file] != before[file]}
    return report, rewritten, after.keys() - before.keys()


def left_to_do(files, name):
    done = {file.name for file in (files / "unfinished" / stored.JOURNALS[name]).iterdir()}
    return set(read(files / "expected.json")["journal_entries"][name]) - done


def test_generate_resumes_a_prompt_file(files, unfinished):
    first, second = read(files / "expected.json")["videos"]
    written = Path(first).stat().st_mtime_ns
    report, rewritten, added = resume("generate")
    assert not rewritten and added == left_to_do(files, "generate")
    assert [video["output"] for video in report["each"]] == [first, second]
    assert Path(first).stat().st_mtime_ns == written
    assert_same_tensors(second, files / "latents.safetensors")


def test_calibrate_resumes(files, unfinished):
    report, rewritten, added = resume("calibrate")
    released = read(files / "calibration.json")
    assert not rewritten and added == left_to_do(files, "calibrate")
    for name in ("options", "steps", "held_out_steps", "fingerprint"):
        assert report[name] == pytest.approx(released[name])


def test_eval_resumes(files, unfinished):
    released = read(files / "eval.json")
    for file in list(Path("eval/.journal").glob("*.json")):  # a video's key names the device that timed it
        if released["device"] in (key := read(file).get("key", "")):
            key = key.replace(released["device"], device_name(CPU))
            file.rename(file.with_stem(hashlib.blake2b(key.encode(), digest_size=12).hexdigest()))

    report, rewritten, added = resume("eval")
    keys = [read(Path("eval/.journal") / name)["key"] for name in added]
    assert not rewritten and keys
    assert sum("training-free @2.5" in key for key in keys) == (files == FIRST)  # the rest are for other rows
    assert released["policies"].items() <= report["policies"].items()
    for label, row in released["rows"].items():
        for name in ("steps", "error", "ssim"):
            assert report["rows"][label][name] == pytest.approx(row[name], abs=1e-3), (label, name)


def test_training_resumes_from_its_rollouts_and_checkpoint(files, unfinished):
    with mock.patch.object(torch.optim.Adam, "step", autospec=True, side_effect=torch.optim.Adam.step) as step:
        _, rewritten, added = resume("train")
    assert step.call_count == 2  # of four
    assert len(rewritten) == 1 and not added  # only the checkpoint
    assert_same_tensors("verifier.safetensors", files / "verifier.safetensors")


def test_a_calibration_sets_the_thresholds(files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(files / "calibration.json", tmp_path)
    released = read("calibration.json")
    generate = f"generate {stored.SMALL} -o out.safetensors"
    by_hand = stored.run(generate + " --redundancy {redundancy} --stability {stability}".format(**released["options"]))
    from_file = stored.run(f"{generate} --calibration calibration.json")
    assert from_file["policy"] == by_hand["policy"]
    assert from_file["mean_steps"] == by_hand["mean_steps"] < 4


@pytest.mark.parametrize(
    "files, name",
    [*((FIRST, name) for name in stored.OUTPUTS), (THIRD, "verifier_scores"), (THIRD, "drafter_logits")],
    ids=lambda value: getattr(value, "name", value),
)
def test_weights_give_what_they_gave(files, name):
    if name == "drafter_logits":
        pytest.importorskip("transformers")
    released = load_file(files / "outputs.safetensors")[name]
    torch.testing.assert_close(stored.OUTPUTS[name](files), released, atol=1e-4, rtol=1e-3)


def test_a_predictor_for_the_demo_gives_what_it_gave():
    released = load_file(THIRD / "outputs.safetensors")["predictor_latents"]
    torch.testing.assert_close(stored.demo_predictor_latents(THIRD), released, atol=1e-3, rtol=0)


def test_bench_replays_saved_depths(monkeypatch):
    monkeypatch.chdir(FIRST)
    report = stored.run("bench --device cpu --model model --depths latents.safetensors --repeats 1 --no-ablation")
    depths = load_file("latents.safetensors")["depths"]
    assert report["latent_frames"] == 6
    assert report["runs"][1]["clip_mean_steps"] == pytest.approx(depths.double().mean().item())
    assert report["runs"][1]["clip_mean_steps"] < 4


REPORTS = [
    *(FIRST / name for name in ("bench", "bench-480x832", "eval")),
    *(SECOND / name for name in ("bench", "bench-estimate", "bench-streams", "eval")),
    *(THIRD / name for name in ("bench", "bench-estimate", "bench-streams", "eval")),
]


@pytest.mark.parametrize(
    "path", [path.with_suffix(".json") for path in REPORTS], ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_a_report_opens_whole(path):
    released = read(path)
    assert Report.load(path, released["format"]) == released
    if released["format"] == tables.FORMAT:
        changes = comparing.compare_reports(comparing.read_report(path), released)
        assert changes["figures"][0]["old_fps"] == released["plain"]["fps"]["whole_clip"]
        assert len(changes["figures"]) > len(released["runs"]) and not changes["unmatched"] and not changes["settings"]


def test_an_attention_table_with_cudnns_splits_is_read(monkeypatch):
    table = read(THIRD / "attention-table.json")
    monkeypatch.setenv("SPECFORCE_ATTENTION_TABLE", str(THIRD / "attention-table.json"))
    choices = load_table(table["card"])
    assert len(choices) == len(table["entries"])
    assert choices[128, 1, 128, 240][:2] == ("cudnn", 1)


def test_an_attention_table_is_read(monkeypatch):
    table = read(FIRST / "attention-table.json")
    monkeypatch.setenv("SPECFORCE_ATTENTION_TABLE", str(FIRST / "attention-table.json"))
    choices = load_table(table["card"])
    assert {shape: choice.backend for shape, choice in choices.items()} == {
        (rows, 1, 32, 128): "triton" for rows in (64, 128, 256)
    }


@pytest.fixture
def begun_with_mean_steps(tmp_path, monkeypatch):
    """Work under `--mean-steps 2`, which made falling shares in the third release."""
    shutil.copytree(stored.THIRD / "mean-steps", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_a_folder_keeps_the_shares_that_it_was_begun_with(begun_with_mean_steps):
    command = f"generate {stored.SMALL} --prompts prompts.txt --format safetensors --mean-steps 2"
    resumed = stored.run(f"{command} -o videos")
    assert resumed["policy"] == "training-free:budget=2.0"
    assert_same_tensors(resumed["each"][1]["output"], "second.safetensors")
    assert stored.run(f"{command} -o new")["each"][1]["depth_shares"] != resumed["each"][1]["depth_shares"]


@pytest.mark.parametrize("is_begun, rows", [(True, [26, 14, 8]), (False, [12, 12, 24])])
def test_a_fit_keeps_the_shares_that_it_was_begun_with(begun_with_mean_steps, computed_rows, is_begun, rows):
    if is_begun:
        work = Path("refresh.safetensors.work")
        work.mkdir()
        shutil.copy("fit-refresh-settings.json", work / "settings.json")
        (work / f"{24 * 'a'}.json").write_text('{"key": "", "value": 0}')  # for its sums, which take megabytes
    stored.run(f"fit-refresh {stored.SMALL} --videos 1 --rank 4 --mean-steps 2 -o refresh.safetensors")
    assert computed_rows[-3:] == rows
