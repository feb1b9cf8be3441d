"""Every command and example with a GPU, at toy sizes: on a CPU, under tests/tools/fake-cuda."""

import json
import os
import subprocess
import sys

import pytest
from support import ROOT
from support.fake_card import FAKE_CARD, needs_fake_card

pytestmark = [pytest.mark.thorough, needs_fake_card]
SMALL = "--size 16x16 --frames 6"
CLIP = "--size 32x32 --layers 2 --repeats 1 --mean-steps 2"
COMMANDS = [
    f"generate {SMALL}",
    f"generate red white {SMALL} --mean-steps 2 --refresh --no-compare -o two.mp4",
    f"generate {SMALL} --frames 9 --video two.mp4 --prompts prompts.txt --method teacache:0.1 --precision fp8",
    f"generate {SMALL} --method sdvg:0.5 -o latents.safetensors",
    "generate fox --model longlive --size 32x32 --frames 21 --mean-steps 2 --decoder tiny -o wan.mp4",
    "generate fox --model lingbot-world --image still.png --size 32x32 --frames 29 --mean-steps 2 -o world.mp4",
    "generate fox --model hy-worldplay --image still.png --size 32x32 --frames 29 --mean-steps 2 -o play.mp4",
    f"calibrate {SMALL} --mean-steps 2.5 --videos 1",
    f"eval {SMALL} --videos 1 --calibration-videos 1 --mean-steps 2 --method training-free:budget=2 --method reuse",
    f"train-verifier {SMALL} --videos 1 --updates 2 --batch 1 --on-policy",
    f"train-predictor {SMALL} --videos 1 --updates 2 --batch 1 --own-rounds 1",
    f"fit-refresh {SMALL} --videos 1",
    f"bench --shape small {CLIP} --window 3,0,3 --frames 21 --method reuse --refresh random --plot p.png",
    f"bench --shape small {CLIP} --window 3,0,3 --frames 21 --streams 2 --method training-free:budget=2",
    f"bench --shape small-world {CLIP} --size 16x16 --frames 29 --no-ablation",
    f"bench --shape small-worldplay {CLIP} --frames 29 --no-ablation",
]
SCRIPT = """
import json, sys, fake_cuda, torch.nn.functional as F, specforce.cli, specforce.tuner
from torch.nn.attention import SDPBackend, sdpa_kernel

attention = F.scaled_dot_product_attention
with_gradient = sdpa_kernel(SDPBackend.MATH)(attention)  # the fake GPU has no fused backward pass
trials = []
specforce.tuner.tune_once = lambda *shape: trials.append(shape)
for command in sys.argv[1:]:
    trials.clear()
    before = fake_cuda.report()
    F.scaled_dot_product_attention = with_gradient if "predictor" in command else attention
    status = specforce.cli.main([*command.split(), "--device", "cuda"])
    counts = {name: fake_cuda.report()[name] - before[name] for name in ("captures", "replays")}
    print("\\noutcome", json.dumps({"command": command, "status": status, "trials": len(trials), **counts}), flush=True)
"""


def on_the_gpu(*arguments, cwd, **more):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "1", **more}
    environment["PATH"] = os.path.dirname(sys.executable) + os.pathsep + environment["PATH"]
    result = subprocess.run([FAKE_CARD, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result


def test_every_command_tries_the_kernels_and_replays_its_graphs(stand_in_cache, tmp_path):
    from PIL import Image

    Image.new("RGB", (32, 32), "teal").save(tmp_path / "still.png")
    (tmp_path / "prompts.txt").write_text("red\nwhite\n")
    result = on_the_gpu("-c", SCRIPT, *COMMANDS, cwd=tmp_path, HF_HUB_CACHE=str(stand_in_cache))
    lines = [line.removeprefix("outcome") for line in result.stdout.splitlines() if line.startswith("outcome")]
    outcomes = [json.loads(line) for line in lines]
    assert [each["command"] for each in outcomes] == COMMANDS
    failed = [each for each in outcomes if each["status"] or not (each["trials"] and each["replays"])]
    assert not failed, result.stderr[-4000:]


EXAMPLE = """
import runpy, sys, fake_cuda, torch, specforce

specforce.Pipeline.from_pretrained.__kwdefaults__["device"] = "cuda"
torch.set_default_device("cuda")
for path in sys.argv[1:]:
    runpy.run_path(path, run_name="__main__")
assert fake_cuda.report()["replays"]
"""


def test_every_example(tmp_path):
    scripts = [path for path in sorted(ROOT.glob("examples/*.py")) if not path.name.startswith("stand_ins")]
    on_the_gpu("-c", EXAMPLE, *scripts, cwd=tmp_path)
    on_the_gpu("-m", "pytest", "-q", "tests/integrations", "-k", "example", cwd=ROOT)  # that one needs a pipeline


PROFILE = """
import json, fake_cuda, torch, specforce.cli, specforce.tuner
from specforce.bench.profiler import chunk, measuring

log = []
chunk.measured_peaks = lambda *args, peaks=chunk.measured_peaks: peaks(*args, side=64)
specforce.tuner.tune_once = lambda *shape: None
torch.cuda.profiler.start = torch.cuda.profiler.stop = lambda: log.append(fake_cuda.report()["captures"])
torch.cuda.nvtx.range_push = lambda name: log.append(name)
torch.cuda.nvtx.range_pop = lambda: None
command = "profile --shape small --size 32x32 --layers 2 --window 3,0,3 --repeats 1 --device cuda --json".split()
assert specforce.cli.main(command) == 1  # this GPU has no kernel times
marks = [place for place, entry in enumerate(log) if isinstance(entry, int)]
print(json.dumps(log[marks[0] : marks[-1] + 1]))

measuring.kernel_totals = lambda *_: {"some kernel": 1e-3}
assert specforce.cli.main(command) == 0
"""


def test_nsight_captures_one_warm_chunk_and_the_tracer_sees_into_graphs(tmp_path):
    result = on_the_gpu("-c", PROFILE, cwd=tmp_path)
    marked, report = map(json.loads, result.stdout.split("\n", 1))
    captures_before, *ranges, captures_after = marked
    assert captures_before == captures_after > 0 and "no kernel times" in result.stderr
    assert [name for name in ranges if name.startswith("chunk")] == ["chunk 2"]
    assert ranges.count("verifier") == 3 and "decoder" in ranges
    calls = [row["calls"] for row in report["kernels"] if row["name"] == "segment_attention"]
    assert report["graphs"] and sum(calls) == 4 * 2 + 1 and "conv2d" in [row["name"] for row in report["kernels"]]
