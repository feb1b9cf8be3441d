"""Recipes: the search that makes one, the commands that take one, and the exact reference behind both."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import DEVICE, status, thorough

from specforce import Engine, KVRefresh, Pipeline, Schedule
from specforce.context import Recent, ShortCleanPass, write_heads
from specforce.engine import model_identity
from specforce.evaluation import evaluate, metrics
from specforce.evaluation.metrics import SameHistory
from specforce.jobs import rendering, write_videos
from specforce.jobs.runner import JobRunner
from specforce.methods import NaiveSteps
from specforce.methods.recipe import Recipe
from specforce.pipeline.recipes import recipe_keywords
from specforce.sampling.generate import Result
from specforce.sampling.speculative import SpeculativeForcing
from specforce.verifiers import FixedBudget, SafePlan

SMALL = "--size 16x16 --frames 6 --dtype float32"
PLAN = {"redundancy": 0.067, "stability": 0.1, "keep": [0.25, 0, 0.75], "refresh": "yes"}


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line, *more):
        code, printed = status(f"{line} --json", *more), capsys.readouterr()
        assert code == 0, printed.err
        return json.loads(printed.out)

    return run


@pytest.fixture
def write(demo, command):
    def recipe(path="r.json", **entries):
        header = {"format": "specforce-calibration", "version": 2, **model_identity(demo.model, "demo")}
        Path(path).write_text(json.dumps(header | {"name": "training-free", "options": PLAN} | entries))

    return recipe


def chunk_error(demo, seed, **options):
    """Return the error of a second chunk, after the exact first one."""
    same = {"frames": 6, "size": (8, 8), "seed": seed}
    prompt = demo.prompts[seed]
    dense = demo(prompt, verifier=None, **same).latents
    got = demo(prompt, initial_latents=dense[:, :, :3], **same | options).latents
    return float((got - dense)[:, :, 3:].square().mean().sqrt() / dense[:, :, 3:].std())


def test_the_search_resumes_and_reports_on_videos_that_it_did_not_see(command, demo, monkeypatch):
    monkeypatch.setattr("specforce.evaluation.plan_search.MOVES", (0.2,))
    seeds, run = [], JobRunner.run

    def counted(runner, job, *more):
        seeds.append(job.seed)
        if len(seeds) == 3:
            raise KeyboardInterrupt
        return run(runner, job, *more)

    monkeypatch.setattr(JobRunner, "run", counted)
    line = f"calibrate {SMALL} --mean-steps 2 --videos 1 --seed 0 -o r.json"
    assert status(line) == 130
    report = command(line)
    assert seeds[-1] == 1 and set(seeds[:-1]) == {0} and len(seeds) == 5 and os.listdir() == ["r.json"]
    assert sum(report["options"]["keep"]) == pytest.approx(1, abs=0.002)

    options = recipe_keywords(Recipe.load("r.json"), demo.target)
    ours, uniform = report["held_out"].values()
    assert ours["error"]["mean"] == pytest.approx(chunk_error(demo, 1, **options), rel=1e-2)
    seen = {x: chunk_error(demo, 0, method=NaiveSteps(schedule=x)) for x in ("FF--", "F-F-", "F--F")}
    best = NaiveSteps(schedule=min(seen, key=seen.get))
    assert uniform["error"]["mean"] == pytest.approx(chunk_error(demo, 1, method=best), rel=1e-2)
    assert chunk_error(demo, 0, **options) <= 1.001 * min(seen.values())


@pytest.mark.thorough
def test_a_larger_error_buys_a_cheaper_recipe(command, demo):
    costs = []
    for most in (0.002, 0.05, 10):
        report = command(f"calibrate {SMALL} --max-error {most} --videos 1 --seed 0 --consider short-clean:0")
        assert report["held_out"]["recipe"]["error"]["mean"] <= most
        assert chunk_error(demo, 0, **recipe_keywords(Recipe.load("calibration.json"), demo.target)) <= most
        costs.append(report["held_out"]["recipe"]["cost"]["mean"])
    assert costs[0] > costs[1] > costs[2] and report["steps"] == 1


def test_an_error_that_nothing_meets_saves_no_recipe(command, capsys):
    line = f"calibrate {SMALL} --max-error 0.001 --videos 1 --context recent:0,0 --timesteps 1000,500 --refresh no"
    assert status(line) == 2 and "no recipe has an error of at most 0.001" in capsys.readouterr().err
    assert not Path("calibration.json").exists()


def loaded(**options):
    return Pipeline.from_pretrained("demo", device=DEVICE, dtype=torch.float32, recipe="r.json", **options)


@pytest.mark.parametrize(
    "entries, steps",
    [
        ({"options": {"keep": [0.3, 0.2, 0.5]}}, 4),
        ({"options": {"budget": 5}}, 8),
        ({"name": "learned", "options": {"epsilon": 0.1}}, 4),
        ({"name": "naive", "options": {"schedule": "F--F", "clean_pass": False}}, 4),
        ({"model": "Retyped"}, 4),
    ],
)
def test_python_and_the_commands_read_a_recipe_alike(command, write, demo, entries, steps):
    write(**entries)
    levels = [1 - k / steps for k in range(steps)]
    timesteps = ",".join(str(1000 * level) for level in levels)
    command(
        f"generate red --size 16x16 --frames 9 --dtype float32 -o o.safetensors --recipe r.json --timesteps {timesteps}"
    )
    want = load_file("o.safetensors", DEVICE)["latents"]
    schedule = Schedule.shifted(levels)
    torch.testing.assert_close(loaded(schedule=schedule)("red", frames=9, size=(8, 8)).latents, want)
    if entries.get("name") != "naive":  # which needs all streams at one position
        with Engine(demo.model, recipe="r.json", size=(8, 8), window=demo.window, schedule=schedule) as engine:
            stream = engine.add(demo.encode_prompt("red"), frames=9)
            got = torch.cat([engine.step()[stream].latents for _ in range(3)], 2)
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)


def test_a_recipe_is_refused_on_another_count_of_steps(command, write, demo, capsys):
    write(options={"redundancy": 0.1, "stability": 0.1}, setting={"schedule": repr(demo.schedule)})
    two = Schedule.shifted([1, 0.5], first_chunk=demo.schedule)
    for call in (
        lambda: loaded(schedule=two),
        lambda: loaded()("red", schedule=two),
        lambda: Engine(demo.model, recipe="r.json", schedule=two),
    ):
        with pytest.raises(ValueError, match="is for a schedule of 4 steps; got one of 2"):
            call()
    assert status("generate --recipe r.json --timesteps 1000,500") == 2 and "4 steps" in capsys.readouterr().err


def test_a_plan_counts_the_later_chunks_steps(command, write, demo, capsys):
    flags = f"{SMALL} --timesteps 1000,500 --first-timesteps 1000,750,500,250"
    line = f"generate red {flags} -o out.safetensors"
    assert command(f"{line} --budget 0.5")["later_mean_steps"] == 1.5
    assert status(f"{line} --budget 0.15,0.25,0.6") == 2 and "must have 1 shares" in capsys.readouterr().err
    schedule = Schedule.shifted([1, 0.5], first_chunk=demo.schedule)
    write(options={"keep": [0.5, 0, 0]}, setting={"schedule": repr(schedule)})  # padded, as release 0.1.0 wrote it
    assert command(f"{line} --recipe r.json")["later_mean_steps"] == 1.5
    report = command(f"eval {flags} --videos 1 --calibration-videos 1 --format none")
    assert [option["mean_steps"] for option in report["best"]] == [1.5]


def test_without_its_verifier_a_recipe_runs_every_step(command, write):
    write()
    pipe = loaded()
    pipe.verifier = None
    assert pipe("red", frames=6, size=(8, 8)).mean_steps == 4


def test_an_engine_refuses_an_unknown_precision(command, write, demo):
    write(precision="FP8")
    with pytest.raises(ValueError, match="its precision must be one of"):
        Engine(demo.model, recipe="r.json")


def test_the_panel_with_every_step_is_exact(command, demo, monkeypatch):
    panels = []
    side_by_side = rendering.side_by_side
    monkeypatch.setattr(rendering, "side_by_side", lambda *x: panels.append(x[0]["every step"]) or side_by_side(*x))
    command(f"generate red {SMALL} --compare --context recent:0,0 --precision fp8")
    assert torch.equal(torch.cat(panels), demo("red", frames=6, size=(8, 8), verifier=None).frames[0])


def test_whatever_reads_a_file_refuses_to_overwrite_it(command, demo, capsys):
    write_heads("heads.json", torch.ones(demo.model.config.num_layers, demo.model.config.num_heads).bool())
    write_videos(demo, ["red"], "clip.gif", frames=3, size=(16, 16))
    before = [Path(name).read_bytes() for name in ("heads.json", "clip.gif")]
    assert status(f"calibrate {SMALL} --mean-steps 2 --consider forcing-kv:heads.json -o heads.json") == 2
    assert "would overwrite an input" in capsys.readouterr().err
    with pytest.raises(ValueError, match="would overwrite an input"):
        write_videos(demo, ["red"], "clip.gif", video="clip.gif", frames=6, size=(16, 16))
    assert before == [Path(name).read_bytes() for name in ("heads.json", "clip.gif")]

    weights = shutil.copytree(demo.preset.folder, "own") + "/diffusion_pytorch_model.safetensors"
    with pytest.raises(ValueError, match="would overwrite an input"):
        write_videos(Pipeline.from_pretrained("demo", weights="own"), ["red"], weights)


def test_a_recipe_gives_what_its_keywords_give_and_flags_override_it(command, write, demo):
    write(context=["short-clean:0"])
    line = "generate red --size 16x16 --frames 9 --dtype float32 -o out.safetensors --recipe r.json"

    def assert_gives(flags, **options):
        command(f"{line} {flags}")
        expected = demo("red", frames=9, size=(8, 8), **options).latents
        torch.testing.assert_close(load_file("out.safetensors", DEVICE)["latents"], expected)

    rest = {"refresh": KVRefresh(demo.refresh_maps), "context": ShortCleanPass(0)}
    plan = FixedBudget(demo.verifier, PLAN["keep"])
    assert_gives("", verifier=plan, **rest)
    assert_gives("--context none --refresh no", verifier=plan)
    assert_gives("--mean-steps 2.5", verifier=FixedBudget(plan, (0.375, 0.375, 0.75)), **rest)
    assert_gives("--verifier training-free", **rest)
    assert_gives("--method naive:1", method=NaiveSteps(1), context=rest["context"])

    write_videos(loaded(), ["red"], "python.safetensors", frames=9, size=(16, 16))
    command(line)
    assert torch.equal(load_file("python.safetensors")["latents"], load_file("out.safetensors")["latents"])


def test_its_files_move_with_it_and_are_never_overwritten(command, write, demo, capsys):
    Path("kit").mkdir()
    shutil.copy(demo.refresh_maps, "kit/maps.safetensors")
    write_heads("kit/heads.json", torch.ones(demo.model.config.num_layers, demo.model.config.num_heads).bool())
    write("kit/r.json", options=PLAN | {"refresh": "maps.safetensors"}, context=["forcing-kv:heads.json"])
    options = recipe_keywords(Recipe.load("kit/r.json"), demo.target)
    assert options["refresh"].rank and options["context"][0].static_heads
    assert status("generate --recipe kit/r.json -o kit/maps.safetensors") == 2
    for output in ("r.json", "heads.json"):
        assert status(f"bench --recipe kit/r.json -o kit/{output}") == 2
    assert capsys.readouterr().err.count("overwrite an input") == 3


@pytest.mark.parametrize(
    "entries, message",
    [
        ({"contxt": ["recent:3,3"]}, "contxt"),
        ({"context": "recent:3,3"}, "must be a list"),
        ({"context": ["os:system"]}, "a context must be"),
        ({"options": PLAN | {"smoth": False}}, "smoth"),
        ({"options": PLAN | {"smooth": "no"}}, "true or false"),
        ({"options": PLAN | {"budget": 2}}, "takes only one of chunk_wise, mean_steps, budget, keep"),
        ({"precision": "fp4"}, "fp4"),
        ({"fingerprint": "other"}, "--other-weights"),
        ({"version": 3}, "upgrade"),
    ],
)
def test_a_setting_that_cannot_be_applied_is_refused(write, capsys, entries, message):
    write(**entries)
    assert status(f"generate {SMALL} --recipe r.json") == 2
    assert message in capsys.readouterr().err
    with pytest.raises(ValueError, match=message):
        Pipeline.from_pretrained("demo", recipe="r.json")


@pytest.mark.parametrize(
    "line",
    [
        "fit-refresh --videos 1",
        "bench --model demo --repeats 1 --no-ablation --mean-steps 4 --decoder none",
        thorough("eval --videos 1 --calibration-videos 1 --mean-steps 1 --format none"),
        thorough("calibrate --videos 1 --mean-steps 1"),
        thorough("train-verifier --videos 1 --updates 1 --batch 1"),
        thorough("train-predictor --videos 1 --updates 1 --batch 1"),
    ],
)
def test_every_command_takes_a_recipe(command, write, monkeypatch, line):
    write(context=["recent:1,1"])
    report = command(f"{line} {SMALL} --recipe r.json")
    assert report["context"] == ["recent:1,1"]
    if line.startswith(("fit-refresh", "bench", "eval")):
        assert report.get("keep") == PLAN["keep"] or "keep=0.25/0/0.75" in json.dumps(report)


@pytest.mark.parametrize("flag", ["--context=recent:0,1", thorough("--attention=int8"), thorough("--precision=fp8")])
def test_the_reference_is_exact_and_the_advice_repeats_its_flags(command, demo, flag):
    line = f"eval {SMALL} --videos 1 --calibration-videos 1 --mean-steps 1 --format none --method naive:1"
    report = command(f"{line} --window 3,3,12 {flag}")
    exact, own = (report["rows"][name] for name in ("every step", "none"))
    assert exact["error"]["mean"] == 0 < own["error"]["mean"] and own["psnr"]["mean"] < 100
    assert own["cost"]["mean"] < exact["cost"]["mean"] == 1
    if "context" in flag:
        assert own["error"]["mean"] == pytest.approx(chunk_error(demo, 0, verifier=None, context=Recent(0, 1)), 1e-3)
    assert {flag, "--window=3,3,12"} < set(words := shlex.split(report["best"][0]["flags"]))
    assert command("generate --frames 6 --size 16x16 -o out.safetensors", *words)["later_mean_steps"] == 1


def test_a_quantised_pipeline_is_no_reference(tmp_path):
    with pytest.raises(ValueError, match="the reference must be exact"):
        evaluate(Pipeline.from_pretrained("demo", precision="fp8"), frames=6, output=tmp_path)


def test_a_plans_baselines_take_its_steps_and_not_the_first_ones(demo):
    methods = {"plan": SpeculativeForcing(FixedBudget(demo.verifier, (0, 0, 1)), KVRefresh())}
    probe = SameHistory(methods, {"random": "plan"}, 0, split=["plan"])
    demo("red", frames=6, size=(8, 8), method=probe)
    plan = probe.figures("plan")
    assert plan["choice_error"] == pytest.approx(plan["error"], 1e-3) == probe.figures("random")["error"]
    assert plan["error"] != pytest.approx(plan["uniform_error"], 0.01) and plan["refresh_steps"] == 0


def test_the_default_is_the_pipelines(demo, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "verifier", SafePlan(demo.verifier))
    report = write_videos(demo, ["red"], tmp_path / "out.safetensors", frames=6, size=(16, 16))
    assert (report["policy"], report["later_mean_steps"]) == ("default", 2.5)


@pytest.mark.quick
def test_border_jumps_and_the_drift_of_steps():
    levels = torch.tensor([0, 2, 4, 14, 16, 18, 20, 22, 24], dtype=torch.uint8)
    frames = levels.view(-1, 1, 1, 1).expand(-1, 2, 2, 3)
    result = Result(torch.ones(1), torch.tensor([4, 4, 4, 3, 3, 3, 1, 2, 1.5]).view(1, -1, 1, 1), chunk=3)
    expected = {"border_ratio": (5 + 1) / 2, "border_jumps": 0.5, "steps_drift": -1.5}
    assert metrics.rollout_figures(result, frames, int) == pytest.approx(expected, 1e-3)
    assert metrics.rollout_figures(result, torch.zeros_like(frames), int)["border_ratio"] == pytest.approx(1)
