"""Comparing saved reports and folders."""

import json
import shutil
from pathlib import Path

import pytest
from support import ROOT, status

from specforce import bench
from specforce.bench import comparing

pytestmark = pytest.mark.usefixtures("workplace")


def report_of(fps, error):
    bars = {} if error is None else {"fps_error": {"whole_clip": error}}
    return {"format": "specforce-bench", "version": 1, "plain": {"fps": {"whole_clip": fps}, **bars}}


@pytest.mark.parametrize(
    "old_error, fps, error, verdict",
    [
        (1, 104, 1, "within noise"),
        (1, 105, 1, "faster"),
        (1, 95, 1, "slower"),
        (None, 104, 1, "within noise"),
        (None, 105, 1, "faster"),
        (0, 100.5, 0, "within noise"),
        (None, 200, None, "noise unknown"),
    ],
)
def test_a_change_counts_beyond_the_noise(old_error, fps, error, verdict):
    (figure,) = comparing.compare_reports(report_of(100, old_error), report_of(fps, error))["figures"]
    assert figure["verdict"] == verdict


@pytest.mark.parametrize(
    "change, message",
    [({"plain": {"fps": {"whole_clip": "fast"}}}, "damaged"), ({"checks": [{"ok": False}]}, "failed check")],
)
def test_a_report_that_cannot_be_compared_is_refused(change, message):
    Path("old.json").write_text(json.dumps(report_of(1, None) | change))
    with pytest.raises(ValueError, match=rf"old\.json .*{message}"):
        comparing.read_report(Path("old.json"))


def profile_of(gemm_ms, kernels="a"):
    rows = [
        {"name": "gemm", "shape": "1x2x3", "stage": "generator", "ms": gemm_ms, "ms_error": 0.1},
        {"name": "conv2d", "shape": "4x5", "stage": "decoder", "ms": 20, "ms_error": 0.1},
    ]
    figures = {"fps": 1000 / (gemm_ms + 20), "fps_error": 0.1, "kernels": rows, "versions": {"kernels": kernels}}
    return json.dumps({"format": "specforce-profile", "version": 1, **figures})


def test_two_profiles_by_kernel_and_by_fps(capsys):
    Path("old.json").write_text(profile_of(10))
    Path("new.json").write_text(profile_of(13, kernels="b"), "utf-8-sig")
    (found,) = bench.compare("old.json", "new.json")["comparisons"]
    verdicts = [(row["name"], row["verdict"]) for row in found["figures"] + found["kernels"]]
    assert verdicts == [("one chunk", "slower"), ("gemm 1x2x3", "slower"), ("conv2d 4x5", "within noise")]
    assert status("compare old.json new.json") == 0
    printed = capsys.readouterr().out
    assert "+30.0%" in printed and "versions.kernels was" in printed


def test_two_folders_with_a_stage_that_was_cut_short():
    for name, us in (("old", 100), ("new", 50)):
        Path(name).mkdir()
        line = {"kind": "kernels", "case": "commit/small/100", "implementation": "cuda", "device_us": us}
        Path(name, "benchmarks.jsonl").write_text(json.dumps(line | {"device_us_error": 1}) + '\n{"kind": "cut sho')
        Path(name, "profile.json").write_text(profile_of(10))
        Path(name, "bench-fastest.json").write_text(json.dumps(report_of(1, 0) | {"checks": [{"ok": name == "old"}]}))
        shutil.copy(ROOT / "tests/release/first/bench-480x832.json", Path(name, "bench.json"))
    report = bench.compare("old", "new")
    by_file = {each["file"]: each for each in report["comparisons"]}
    assert list(by_file) == ["bench.json", "benchmarks.jsonl", "profile.json"]
    assert by_file["benchmarks.jsonl"]["kernels"][0]["verdict"] == "faster"
    assert {row["change"] for row in by_file["bench.json"]["figures"]} == {0}
    assert "has a failed check" in str(report)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("old.json wan", "one of each"),
        ("old.json missing.json", "does not exist"),
        ("old.json wan/config.json", "must have the format"),
        ("old.json bench.json", "no figure in common"),
        ("wan wan", "no figure in common"),
    ],
)
def test_mistakes(capsys, arguments, message):
    Path("old.json").write_text(profile_of(10))
    Path("bench.json").write_text(json.dumps(report_of(1, None)))
    assert status(f"compare {arguments}") == 2
    assert message in capsys.readouterr().err
