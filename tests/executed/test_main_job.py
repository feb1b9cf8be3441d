"""The commands of a user's first hour on a Hopper GPU, on a small Wan with heads of 128."""

import json
import shutil
import sys
from contextlib import contextmanager

import pytest
import torch
from support import status, thorough

from specforce.engine import request
from specforce.engine.video import Video
from specforce.models.wan.family import BASE
from specforce.models.wan.vae_weights import CONFIG, random_weights
from specforce.ops.testing.cases import relative_error
from specforce.utils.codec_output import ChunkDecoding
from specforce.utils.files import write_tensors
from specforce.verifiers import FixedDepths, TrainingFree

FRAMES = 15  # latent ones: the window fills, and moves on


class SomeDepths(FixedDepths):
    """Seeded depths, which give sparse passes that no rounding can change."""

    def __init__(self):
        super().__init__(torch.randint(1, 5, (1, FRAMES, 4, 6), generator=torch.Generator().manual_seed(0)))


@pytest.fixture
def generate(hub, monkeypatch):
    """Runs the command on the CPU's noise, and returns the latents of its video."""
    chunks, draw, finish = [], request.draw_noise, Video.finish
    monkeypatch.setattr(request, "draw_noise", lambda *args: draw(*args[:-1], torch.device("cpu")).to(args[-1]))
    monkeypatch.setattr(Video, "finish", lambda video, x, *a: chunks.append(x.cpu().double()) or finish(video, x, *a))

    def run(options, size="64x96"):
        assert status(f"generate --model longlive fox --size {size} --frames {4 * FRAMES - 3} {options}") == 0
        return torch.cat(chunks, 2)[:, :, -FRAMES:]

    return run


@contextmanager
def checked_gpu_run(kernels, replays_above):
    """Assert that the block writes a whole out.mp4, and on a simulated GPU replays graphs and runs these kernels."""
    import av

    fake = sys.modules.get("fake_cuda")
    before = fake and fake.report()
    yield
    with av.open("out.mp4") as video:
        assert sum(1 for _ in video.decode(video=0)) == 4 * FRAMES - 3
    if fake:
        after = fake.report()
        assert after["replays"] > before["replays"] + replays_above
        for kernel in kernels:
            assert after["executed_kernels"][kernel] > before["executed_kernels"].get(kernel, 0)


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
    method = f"--verifier {__name__}:SomeDepths" if options else ""
    exact = generate(f"{method} --device cpu --dtype float32 -o exact.safetensors")
    cpu_error = relative_error(generate(f"{method} {on_cpu} --device cpu --dtype bfloat16 -o cpu.safetensors"), exact)
    with checked_gpu_run([kernel], replays_above=FRAMES):
        error = relative_error(generate(f"{method} {options} --device cuda -o out.mp4"), exact)
    print(f"against float32: {error:.4f}, and {cpu_error:.4f} on the CPU")
    assert error < 1.25 * cpu_error
    assert len(list(tmp_path.glob("cache/tuning-*.json"))) == (not options)  # only `auto` has a choice to try


@pytest.fixture(scope="module")
def base_with_the_real_vae(stand_in_cache, tmp_path_factory):
    """The stand-ins' base folder, with a VAE of Wan's own widths and random weights."""
    base = tmp_path_factory.mktemp("base")
    shutil.copytree(pytest.importorskip("stand_ins").snapshot(stand_in_cache, BASE), base, dirs_exist_ok=True)
    (base / "vae" / "config.json").write_text(json.dumps(CONFIG))
    write_tensors(base / "vae" / "diffusion_pytorch_model.safetensors", random_weights())
    return base


@pytest.mark.parametrize(
    "options, kernels",
    [
        ("", ["attention_kernel", "kv_write_kernel"]),
        (
            "--mean-steps 1.7 --precision fp8 --attention int8 --context forcing-kv",
            ["hopper_attention_kernel", "int8_rescale_kernel", "quantise_rows_kernel", "list_blocks_kernel"],
        ),
    ],
    ids=["default", "fastest"],
)
def test_frames_through_wans_vae_at_its_real_widths(generate, base_with_the_real_vae, monkeypatch, options, kernels):
    """The later chunks have sparse steps, and the last has strips."""
    ranks = torch.randperm(9).float().view(1, 3, 1, 3)  # in place of scores, among which rounding would choose
    monkeypatch.setattr(TrainingFree, "score", lambda self, draft: 100 * ranks.to(draft.active.device))
    pieces, finish = [], ChunkDecoding.frames
    monkeypatch.setattr(ChunkDecoding, "frames", lambda decoding: pieces.append(finish(decoding)) or pieces[-1])

    def frames(more):
        generate(f"--base {base_with_the_real_vae} {more} -o out.mp4", size="16x48")
        return torch.cat(pieces, 1)[:, -(4 * FRAMES - 3) :].double() - 127.5

    without_rounding = options.replace("--precision fp8 --attention int8", "")
    exact = frames(f"{without_rounding} --device cpu --dtype float32")
    cpu_error = relative_error(frames(f"{options} --device cpu --dtype bfloat16"), exact)
    with checked_gpu_run([*kernels, "cross_attention_kernel", "norm_silu_kernel"], replays_above=2 * FRAMES - 2):
        error = relative_error(frames(f"{options} --device cuda"), exact)
    print(f"frames against float32: {error:.4f}, and {cpu_error:.4f} on the CPU")
    assert error < 1.25 * cpu_error < 0.1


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
