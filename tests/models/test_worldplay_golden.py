"""Against every tensor that the original HY-WorldPlay code gave. tests/world/test_poses.py has the camera's."""

import pytest
import torch
from support import DEVICE, thorough
from support.worldplay import BAR, GOLDEN, golden_case

from specforce import generate, load_model, open_video
from specforce.ops.testing.cases import relative_error
from specforce.verifiers import FixedDepths
from specforce.world import join_prompt


@pytest.fixture(scope="module")
def model():
    return load_model(GOLDEN, device=DEVICE)


def assert_matches(got, want):
    assert relative_error(got, want.double()) < BAR


def test_the_prefix(model):
    case, prompt, scene = golden_case()
    assert_matches(model.prefix.embed(prompt[0], scene.vision[0])[None], case["prefix"])
    *_, (keys, values) = model.text_keys_and_values(prompt, scene.vision)
    assert_matches(keys, case["prefix_keys"])
    assert_matches(values, case["prefix_values"])


def test_single_passes_and_the_cache(model, backend):
    case, prompt, scene = golden_case()
    noise, latents = case["noise"].split(4, 2), case["latents"].split(4, 2)
    with open_video(model, prompt, conditioning=scene, backend=backend) as video:
        assert_matches(video.step(noise[0], 1000)[0], case["first_flow"])
        video.finish(latents[0])
        video.step(noise[1], 1000)
        cached = video._video.runner.workspace.cache.read(-1, 20 + 96)
        for got, name in zip(cached, ("keys", "values"), strict=True):
            attentions = torch.cat(got.chunk(2, 2))
            assert_matches(attentions[:, :20], case[f"prefix_{name}"].expand(2, -1, -1, -1))
            assert_matches(attentions[:, 20:], case[f"memory_{name}"])
        for finished in latents[1:8]:
            video.finish(finished)
        assert_matches(video.step(noise[8], 1000)[0], case["last_chunk_flow"])

    no_glyphs = join_prompt(case["text_embeds"], case["text_mask"], case["glyph_embeds"], 0 * case["glyph_mask"])
    with open_video(model, no_glyphs, conditioning=scene, backend=backend) as video:
        assert_matches(video.step(noise[0], 1000)[0], case["first_flow_no_glyphs"])


@pytest.mark.parametrize("merge", [True, False])
@pytest.mark.parametrize("name", ["latents", "depths_latents"])
@pytest.mark.parametrize("backend", ["torch", thorough("triton")])
def test_a_whole_video(model, backend, name, merge):
    case, prompt, scene = golden_case()
    verifier = FixedDepths(case["depths"]) if name == "depths_latents" else None
    result = generate(
        model, prompt, conditioning=scene, noise=case["noise"][None], verifier=verifier, backend=backend, merge=merge
    )
    assert_matches(result.latents, case[name])
    assert torch.equal(result.depths, case["depths"].long()) if verifier else result.mean_steps == 4


def test_bfloat16():
    case, prompt, scene = golden_case()
    model = load_model(GOLDEN, device=DEVICE, dtype=torch.bfloat16)
    result = generate(model, prompt, conditioning=scene, noise=case["noise"][None])
    assert relative_error(result.latents, case["latents"].double()) < 1e-2
