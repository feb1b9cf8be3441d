"""What `eval` tells its user."""

import csv
import json
import shlex
import shutil

import pytest
import torch
from support import assert_near, randn, status

from specforce import Schedule, generate, open_video
from specforce.evaluation import evaluate, summary
from specforce.evaluation.plan_search import uniform_plans
from specforce.sampling.oracle import with_fresh_keys
from specforce.sampling.sampler import Method
from specforce.utils.report import write_csv
from specforce.verifiers import FixedDepths


def rows(ratio=0.5, **figures):
    table = {label: {"steps": {"mean": steps}, "error": {"mean": error}} for label, (steps, error) in figures.items()}
    return {label: row | {"error_over_best": {"mean": ratio, "error": 0.05}} for label, row in table.items()}


@pytest.mark.quick
def test_the_best_option_keeps_to_its_budget():
    table = rows(**{"every step": (4, 0), "a @2": (2.74, 0.01), "b @2": (2.05, 0.2), "c": (1, 0.3), "d": (1, None)})
    flags = {label: f"--{label}" for label in table}
    best = summary.best_options(table, flags, [0.5, 1.5, 2, 4])
    assert [option["flags"] for option in best] == ["--c", "--b @2", "--every step"]


@pytest.mark.quick
@pytest.mark.parametrize("ratio, is_tie", [(0.9, False), (0.97, True), (1.2, True)])
def test_plain_fewer_steps_are_named_unless_they_clearly_lose(ratio, is_tie):
    table = rows(ratio, **{"every step": (4, 0), "a @2.5": (2.5, 0.1), "best uniform 2": (2, 0.2)})
    flags = {"a @2.5": "--method reuse", "best uniform 2": "--method naive:schedule=F--F"}
    (option,) = summary.best_options(table, flags, [2.5])
    assert option["plain"] == ({"row": "best uniform 2", "flags": "--method naive:schedule=F--F"} if is_tie else None)


@pytest.mark.quick
def test_a_spreadsheet_runs_no_cell(tmp_path):
    write_csv(tmp_path / "t.csv", [["=1+1", " @x", "\t-y", 'a "b",\nc', -1.5]])
    with (tmp_path / "t.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [["'=1+1", "' @x", "'\t-y", 'a "b",\nc', "-1.5"]]


def test_uniform_schedules_are_interpolated_to_a_rows_flops():
    video = {f"best uniform {n}": {"error": error} for n, error in ((1, 0.4), (2, 0.2), (3, 0.1))}
    video["row"] = {"error": 0.15, "same_history_steps": 1.4, "refresh_steps": 0.1}
    assert summary.over_best_uniform([video], "row", 4)["mean"] == pytest.approx(0.15 / 0.3)
    assert uniform_plans(2, 4) == [(1, 0, 0), (0, 1, 0), (0, 0, 1)]
    assert uniform_plans(3, 8) == [(1, 1, 0, 0, 0, 0, 0), (1, 0, 0, 0, 0, 0, 1)]


def test_fresh_keys_equal_a_dense_sampler_that_keeps_committed_drafts(model):
    prompt, noise, depths = randn(1, 3, 10), randn(4, 1, 3, 3, 4, 6), torch.randint(1, 5, (1, 3, 2, 3))
    depths = depths.to(noise.device)

    class Fresh(Method):
        def denoise(self, video, noise, schedule):
            return with_fresh_keys(video, noise, schedule, FixedDepths(depths))

    draft, per_latent = torch.zeros_like(noise[0]), depths.repeat_interleave(2, 2).repeat_interleave(2, 3)[:, None]
    with open_video(model, prompt, size=(4, 6)) as video:
        for step in Schedule.shifted():
            x = torch.lerp(draft, noise[step.number - 1], step.sigma)
            draft = torch.where(per_latent >= step.number, x - step.sigma * video.step(x, step.timestep)[0], draft)
    assert_near(generate(model, prompt, noise=noise, method=Fresh()).latents, draft, 2e-5)
    assert not torch.allclose(
        generate(model, prompt, noise=noise, verifier=FixedDepths(depths)).latents, draft, atol=1e-3
    )


QUICK_EVAL = "eval --size 16x16 --frames 6 --videos 1 --calibration-videos 1 --mean-steps 1 --format none --json"


@pytest.mark.parametrize(
    "flags, refreshed",
    [
        ("--refresh First-Layer --verifier oracle:0.1 --verifier training-free:0.1,share=0.7", "First-Layer"),
        pytest.param("--refresh No", None, marks=pytest.mark.thorough),
        ("--timesteps 1000,500", None),  # which the demo's maps do not fit
    ],
)
def test_which_rows_get_a_refresh(tmp_path, monkeypatch, capsys, flags, refreshed):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("specforce.evaluation.evaluating.yardstick_rows", lambda *_: [])
    monkeypatch.setattr("specforce.evaluation.summary.over_best_uniform", lambda *_: {"mean": None, "error": None})
    assert status(f"{QUICK_EVAL} --verifier training-free:budget=1.5 {flags}") == 0
    printed = capsys.readouterr()
    labels = [label for label in json.loads(printed.out)["rows"] if "refresh" in label]
    assert labels == ([f"training-free:budget=1.5,refresh={refreshed}"] if refreshed else [])
    assert ("there are no rows with a refresh" in printed.err) == ("--timesteps" in flags)


@pytest.mark.parametrize(
    "flags, message",
    [("--verifier oracle", "needs a token-wise verifier"), ("--timesteps 1000,500", "fitted on the timesteps")],
)
def test_a_refresh_that_was_asked_for_is_never_dropped(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    assert status(f"{QUICK_EVAL} {flags} --refresh") == 2
    assert message in capsys.readouterr().err


def test_eval_splits_the_error_and_its_advice_runs(demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    maps = shutil.copy(demo.refresh_maps, "-maps @home, $2 $x=1.safetensors")
    methods = ["training-free:budget=2", "oracle:budget=2"]
    few = {"videos": 1, "calibration_videos": 1, "frames": 6, "size": (32, 32), "format": "none"}
    report = evaluate(demo, methods=methods, mean_steps=[2], refresh=maps, **few)
    stale, fresh = (report["rows"][f"training-free:budget=2{more}"] for more in ("", f",refresh={maps}"))
    assert stale["choice_error"]["mean"] + stale["stale_error"]["mean"] == pytest.approx(stale["error"]["mean"])
    assert 0 < fresh["refresh_steps"]["mean"] < 0.3 and stale["refresh_steps"]["mean"] is None
    assert report["rows"]["oracle:budget=2"]["error"]["mean"] < fresh["error"]["mean"]  # and yet it is no option
    (best,) = report["best"]
    assert best["row"].endswith(maps) and str(report).endswith(best["flags"])
    assert status("generate --frames 6 -o out.safetensors", *shlex.split(best["flags"])) == 0
    assert status("generate --method reuse --refresh") == status("generate --refresh nowhere") == 2
