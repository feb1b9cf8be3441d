"""The roofline, error bars, steps' shares, comparisons and the refresh's cost. Every clock here is made up."""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import ROOT, TINY, randn, save_folder, status
from torch.utils.flop_counter import FlopCounterMode

from specforce import Window, stream
from specforce.bench.flops import ChunkWork, refresh_flops
from specforce.bench.workload import ReplayedDepths, clustered_depths, random_refresh
from specforce.context import ForcingKV
from specforce.engine.video import Video
from specforce.models.families import random_model
from specforce.models.wan.network import WanConfig
from specforce.ops.testing import timing
from specforce.utils import clock as clock_module

SMALL = "bench --model wan --dtype float32 --size 32x48 --frames 21 --mean-steps 2 --no-ablation"
RELEASED = ROOT / "tests" / "release" / "first" / "bench-480x832.json"
pytestmark = pytest.mark.usefixtures("workplace")


def estimate(capsys, options=""):
    assert status(f"bench --estimate --json --decoder none --mean-steps 2.5 --frames 69 {options}") == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.quick
@pytest.mark.parametrize(
    "options, attention, linear",
    [("", 989, 989), ("--precision fp8 --attention int8", 1979, 1979), ("--card b200 --precision fp8", 2250, 4500)],
)
def test_a_dense_chunks_limit_by_hand(capsys, options, attention, linear):
    dense = estimate(capsys, options)["runs"][0]
    attention_flops = 4 * 4680 * 18720 * 1536 * (4 * 30 + 29)
    linear_flops = 2 * 4680 * 1536 * ((6 * 1536 + 2 * 8960) * (4 * 30 + 29) + 3 * 1536)
    assert dense["chunk"]["attention_ms"] == pytest.approx(attention_flops / attention / 1e9)
    assert dense["chunk"]["linear_layers_ms"] == pytest.approx(linear_flops / linear / 1e9, 2e-3)  # and the head
    assert dense["fps"]["full_window"] == pytest.approx(12_000 / dense["chunk"]["ms"])


def test_few_rows_are_bound_by_reading_the_weights(capsys):
    dense = estimate(capsys, "--size 16x16 --card h200")["runs"][0]
    assert dense["chunk"]["linear_layers_ms"] == pytest.approx(4 * 2 * 30 * 1536 * (6 * 1536 + 2 * 8960) / 4.8e9, 0.01)


def test_an_estimate_says_what_it_is_and_a_refresh_keeps_its_budget(capsys):
    assert (
        status("bench --estimate --shape 14b --size 720x1280 --layers 2 --window 3,0,all --refresh --decoder none") == 0
    )
    assert capsys.readouterr().out.startswith("A projection, not a measurement")
    refresh = estimate(capsys, "--refresh random")["refresh"]
    assert refresh["rank"] == 256 and 0.01 < refresh["flops_of_a_pass"] < 0.04


@pytest.mark.parametrize(
    "options, message",
    [
        ("--estimate --layers 1 --method teacache:0.1", "needs a fixed cost"),
        ("--estimate --no-graphs", "takes no --no-graphs"),
        ("--estimate --card a100 --precision fp8", "no FP8 tensor cores"),
        ("--estimate --dtype float32", "float32"),
        ("--card b200 --attention int8", "needs a Hopper GPU"),
        ("--compare wan/config.json", "must have the format specforce-bench"),
        ("--shape small --layers 1 --refresh random", "this model has one"),
        ("--model wan --refresh missing.safetensors", "is not a file"),
    ],
)
def test_mistakes(capsys, options, message):
    assert status(f"bench {options}") == 2
    assert message in capsys.readouterr().err


def test_the_refreshs_flops_are_those_really_done(model):
    depths = clustered_depths(2, (1, 2, 2, 3), 2)
    refresh = random_refresh(model.config)
    counts = []
    for chosen in (None, refresh):
        options = {"frames": 2, "size": (4, 6), "window": Window(2, 1, 5), "graphs": False, "backend": "torch"}
        chunks = stream(model, randn(1, 4, 10), verifier=ReplayedDepths(depths), refresh=chosen, **options)
        with FlopCounterMode(display=False) as counter:
            next(chunks)
        counts.append(counter.get_total_flops())
    assert counts[1] - counts[0] == sum(
        refresh_flops(TINY, 12, int((depths < step).sum()), refresh.rank) for step in (2, 3, 4)
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's events take no made-up clock")
def test_error_bars_shares_and_the_refreshs_time(monkeypatch, change_plain, capsys):
    """A step takes 1, 2 and 4 s in the three repeats, and a refresh half of that."""
    clock = [0.0]

    def taking(share, function):
        def slow(*args, **kwargs):
            done = json.loads(Path("new.json").read_text()).get("plain", {}) if Path("new.json").exists() else {}
            clock[0] += share * 2 ** done.get("repeats", 0)
            return function(*args, **kwargs)

        return slow

    for module in (timing, clock_module):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(Video, "step", taking(1, Video.step))
    change_plain(taking(1, torch.clone))
    monkeypatch.setattr("specforce.sampling.refresh.recompute_first_layer", taking(0.5, lambda *args: None))
    assert status(f"{SMALL} --refresh --card h100 -o new.json --compare {RELEASED}") == 0
    out = capsys.readouterr().out
    report = json.loads(Path("new.json").read_text())
    dense, sparse, _ = report["runs"]
    speeds = torch.tensor([21 / 8, 21 / 16, 21 / 32])
    assert dense["fps"]["whole_clip"] == 21 / 16
    assert dense["fps_error"]["whole_clip"] == pytest.approx(float(speeds.std()) / 3**0.5)
    assert list(sparse["step_shares"].values()) == pytest.approx([2 / 9.5, *[2.5 / 9.5] * 3, 0])  # one chunk refreshes
    assert report["refresh"]["time_of_a_pass"] == pytest.approx(0.5)
    limit = dense["limit"]["whole_clip"]
    assert limit["share"] == 21 / 16 / limit["fps"]
    assert (
        re.search(r"1.312 +0.57", out) and "another setting: config.dim was 1536" in out and "precision was" not in out
    )
    assert "first_chunk_timesteps was" in out and "setting: timesteps" not in out
    assert "4.00 steps, whole clip" in [figure["name"] for figure in report["comparison"]["figures"]]


@pytest.mark.parametrize("options", ["--precision fp8", "--attention int8"])
def test_8_bit_runs_pass_their_checks_and_can_fail(change_plain, options):
    assert status(f"{SMALL} --repeats 1 {options}") == 0
    change_plain(lambda latents: 1.15 * latents)
    assert status(f"{SMALL} --repeats 1 {options}") == 1


def test_an_estimate_has_a_measurements_figures_and_stands_beside_them(capsys):
    save_folder(random_model(replace(TINY, in_dim=16, out_dim=16)), Path("wide"))
    workload = "--model wide --size 16x32 --frames 21 --window 3,0,3 --mean-steps 2 --decoder tiny"
    assert status(f"bench {workload} --repeats 1 --no-ablation --card h100 -o run.json") == 0
    assert status(f"bench {workload} --estimate --compare run.json -o limit.json --plot limit.png") == 0
    assert "projected limit" in capsys.readouterr().out.rpartition("beside run.json")[2]
    measured, projected = (json.loads(Path(name).read_text()) for name in ("run.json", "limit.json"))
    assert measured["runs"][1].keys() - projected["runs"][1].keys() == {"limit"}
    assert measured["runs"][1]["limit"]["full_window"]["fps"] == projected["runs"][1]["fps"]["full_window"]
    assert len(projected["comparison"]["figures"]) == 9 and not projected["comparison"]["settings"]

    assert measured["runs"][2]["limit"]["whole_clip"]["fps"] == projected["runs"][2]["fps"]["whole_clip"]  # the default
    row = projected["end_to_end"]["runs"][2]
    assert 0 < row["expected_fps"] < row["fps"]
    assert 21 / row["fps"] == pytest.approx(
        21 / projected["runs"][1]["fps"]["whole_clip"] + row["stages"]["decoding"]["ms"] / 1e3
    )


def test_a_published_model_is_estimated_without_its_weights(capsys):
    report = estimate(capsys, "--model lingbot-world --frames 61")  # its chunks have four latent frames
    assert report["config"]["camera"] and report["config"]["dim"] == 1536 and report["window"]["sink"] == 6


@pytest.mark.quick
def test_forcing_kv_saves_a_pass_of_the_small_wan_1_4_times_its_flops(capsys):
    whole, short = (ChunkWork(WanConfig(), Window(), 1560, 18, context).step() for context in ((), [ForcingKV()]))
    assert short.attention_flops == pytest.approx(4 * 4680 * 1560 * 1536 * (5 + 29 * 6), 1e-4)
    assert whole.flops / short.flops >= 1.4
    dense = estimate(capsys, "--context forcing-kv --context short-clean:0")["runs"][0]
    frames = 4 * (5 + 29 * 6) + 29 * 3
    assert dense["chunk"]["attention_ms"] == pytest.approx(4 * 4680 * 1560 * 1536 * frames / 989e9, 1e-4)


def test_the_plain_sampler_checks_the_engine_under_a_context_too(change_plain):
    command = f"{SMALL} --repeats 1 --context recent:0,1"
    assert status(command) == 0
    change_plain(lambda latents: 1.01 * latents)
    assert status(command) == 1


def test_an_estimate_counts_wans_decoder_without_diffusers(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    report = estimate(capsys, "--decoder wan --layers 1")
    generator, both = report["runs"][-1]["fps"]["full_window"], report["end_to_end"]["runs"][0]["full_window_fps"]
    assert 22.4 / 989 < 12 / both - 12 / generator < 22.4 / 989 + 0.1 / 3.35  # 22.4 TFLOP and under 0.1 TB a chunk
