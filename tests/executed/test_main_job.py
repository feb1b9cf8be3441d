"""The commands of a user's first hour on a Hopper card, on a small Wan with heads of 128."""

import json
import sys

import pytest
import torch
from support import status, thorough

from specforce.bench.cases import relative_error
from specforce.engine import request
from specforce.engine.video import Video
from specforce.verifiers import FixedDepths

FRAMES = 15  # latent ones: the window fills, and moves on


class SomeDepths(FixedDepths):
    """Sparse passes that no rounding can change."""

    def __init__(self):
        super().__init__(torch.randint(1, 5, (1, FRAMES, 4, 6), generator=torch.Generator().manual_seed(0)))


@pytest.fixture
def generate(hub, monkeypatch):
    """Runs the command on the CPU's noise, and returns the latents of its video."""
    chunks, draw, finish = [], request.draw_noise, Video.finish
    monkeypatch.setattr(request, "draw_noise", lambda *args: draw(*args[:-1], torch.device("cpu")).to(args[-1]))
    monkeypatch.setattr(Video, "finish", lambda video, x, *a: chunks.append(x.cpu().double()) or finish(video, x, *a))

    def run(options):
        assert status(f"generate --model longlive fox --size 64x96 --frames {4 * FRAMES - 3} {options}") == 0
        return torch.cat(chunks, 2)[:, :, -FRAMES:]

    return run


@pytest.mark.parametrize(
    "options, on_cpu, kernel",
    [
        ("", "", "attention_kernel"),
        thorough("--attention hopper", "", "hopper_attention_kernel"),
        ("--attention int8 --precision fp8", "--attention int8 --precision fp8", "int8_write_kernel"),
    ],
    ids=["default", "hopper", "8 bits"],
)
def test_a_video_is_as_near_float32_as_the_cpus(generate, tmp_path, options, on_cpu, kernel):
    import av

    method = f"--verifier {__name__}:SomeDepths" if options else ""
    exact = generate(f"{method} --device cpu --dtype float32 -o exact.safetensors")
    cpu_error = relative_error(generate(f"{method} {on_cpu} --device cpu --dtype bfloat16 -o cpu.safetensors"), exact)
    fake = sys.modules.get("fake_cuda")
    before = fake and fake.report()
    error = relative_error(generate(f"{method} {options} --device cuda -o out.mp4"), exact)
    print(f"against float32: {error:.4f}, and {cpu_error:.4f} on the CPU")
    assert error < 1.25 * cpu_error
    with av.open("out.mp4") as video:
        assert sum(1 for _ in video.decode(video=0)) == 4 * FRAMES - 3
    assert len(list(tmp_path.glob("cache/tuning-*.json"))) == (not options)  # only `auto` has a choice to try
    if fake:
        after = fake.report()
        assert after["replays"] > before["replays"] + FRAMES
        assert after["executed_kernels"][kernel] > before["executed_kernels"].get(kernel, 0)


@pytest.mark.thorough
def test_tune_passes_our_kernels_and_doctor_reports_it(capsys):
    assert status("tune --heads 1 --keys 256 --rows 128 --seconds 600 --json") == 0
    record = json.loads(capsys.readouterr().out)
    assert {"triton few", "triton many", "hopper", "int8"} <= {
        result["kernel"] for result in record["results"].values()
    }
    assert {result["outcome"] for result in record["results"].values()} == {"passed"} and not record["untried"]
    assert status("doctor") == 0
    assert "the int8 kernel: passed" in capsys.readouterr().out
