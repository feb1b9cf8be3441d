"""Against outputs of the original Self-Forcing and LongLive code, and against diffusers."""

import itertools

import pytest
import torch
from safetensors.torch import load_file
from support import DEVICE, assert_near, checkpoint_of, randn, thorough
from support.golden import GOLDEN, LINGBOT, golden_error

from specforce import Schedule, generate, load_model
from specforce.models.families import PRESETS
from specforce.ops.testing.cases import relative_error
from specforce.world import Camera, Scene

SAMPLERS = ["self-forcing", "framewise", "longlive", "longlive-depths"]
LONG_VIDEO = ["self-forcing-extend", "longlive-switch", "longlive-switch-new-sink", "longlive-endless", "longlive-lora"]


def routes(names):
    every = itertools.product(("torch", "triton"), names, (True, False))
    return [thorough(*route, unless=route[0] == "torch") for route in every]


@pytest.mark.parametrize("backend, name, merge", routes(SAMPLERS + LONG_VIDEO))
def test_float32(backend, name, merge):
    assert golden_error(name, backend=backend, merge=merge) < 1e-4


@pytest.mark.parametrize("backend, name, merge", routes(["case"]))
def test_lingbot(backend, name, merge):
    case, preset = load_file(LINGBOT / f"{name}.safetensors", DEVICE), PRESETS["lingbot-world"]
    scene = Scene(case["image_cond"], Camera(case["poses"], case["intrinsics"]))
    options = {"window": preset.window, "schedule": preset.schedule, "backend": backend, "merge": merge}
    result = generate(
        load_model(LINGBOT, device=DEVICE), case["prompt_embeds"], noise=case["noise"], conditioning=scene, **options
    )
    assert relative_error(result.latents, case["latents"].double()) < 1e-4


def test_lingbots_camera():
    case = load_file(LINGBOT / "case.safetensors")
    camera = Camera(case["poses"], case["intrinsics"])
    assert camera.frames == 28 and (camera.motions(0, 28) - case["relative_poses"]).abs().max() < 1e-5
    assert (camera.rays(5, 28, (8, 12)) - case["plucker"][:, :, 5:]).abs().max() < 1e-5


def test_the_example_inside_diffusers():
    diffusers = pytest.importorskip("diffusers")
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
    from inside_diffusers import sample

    config, case = load_model(GOLDEN).config, load_file(GOLDEN / "cases" / "longlive-depths.safetensors", DEVICE)
    theirs = diffusers.WanTransformer3DModel(num_attention_heads=2, text_dim=64, ffn_dim=config.ffn_dim, num_layers=2)
    theirs.load_state_dict(
        convert_wan_transformer_to_diffusers(load_file(GOLDEN / "diffusion_pytorch_model.safetensors"))
    )
    arguments = theirs.to(DEVICE), case["prompt_embeds"].float(), case["noise"].float(), case["depths"]
    passes = []
    theirs.proj_out.register_forward_hook(lambda *_: passes.append(1))
    unmerged = sample(*arguments, merge=False)
    unmerged_passes = len(passes)
    merged = sample(*arguments)
    assert len(passes) - unmerged_passes == unmerged_passes - merged.shape[2] // 3
    assert relative_error(merged, unmerged.double()) < 1e-5
    assert relative_error(merged, case["latents"].double()) < 1e-4


@pytest.mark.parametrize("name, backend", [*((name, "torch") for name in SAMPLERS), thorough("self-forcing", "triton")])
def test_bfloat16(name, backend):
    assert golden_error(name, torch.bfloat16, backend=backend) < 1.2e-2


def test_a_first_step_matches_diffusers(model):
    diffusers = pytest.importorskip("diffusers")
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

    theirs = diffusers.WanTransformer3DModel(
        num_attention_heads=3, attention_head_dim=32, in_channels=3, out_channels=3, text_dim=10, freq_dim=16,
        ffn_dim=80, num_layers=2,
    )  # fmt: skip
    theirs.load_state_dict(convert_wan_transformer_to_diffusers(checkpoint_of(model)))
    prompt, noise = randn(2, 5, 10), randn(1, 2, 3, 3, 4, 6)
    with torch.no_grad():
        padded = torch.nn.functional.pad(prompt, (0, 0, 0, 507))
        flow = theirs.to(DEVICE)(noise[0], torch.full((2,), 1000.0, device=DEVICE), padded).sample
    assert_near(generate(model, prompt, noise=noise, schedule=Schedule.shifted([1])).latents, noise[0] - flow, 1e-4)
