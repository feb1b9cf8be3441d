"""HY-WorldPlay on the engine, against a plain dense sampler and against itself by other routes."""

import pytest
import torch
from support import DEVICE, assert_near, randn
from support.worldplay import BAR, TINY, random_prompt, random_scene

from specforce import Engine, KVRefresh, Schedule, Window, generate, methods, open_video, stream, verifiers, warm_up
from specforce.engine.schedule import FOUR_STEPS
from specforce.models.families import random_model
from specforce.models.hy_worldplay.benchmark import plain_chunks
from specforce.models.hy_worldplay.scene import random_pose_string
from specforce.models.precision import with_precision
from specforce.sampling.speculative import SpeculativeForcing
from specforce.verifiers import FixedBudget, FixedDepths, TrainingFree
from specforce.world import Camera, PosedScene, Scene, poses_from_actions

SHORT = "w-2, right-3, a-2"


@pytest.fixture(scope="module")
def worldplay():
    return random_model(TINY, device=DEVICE)


@pytest.mark.parametrize("seed, frames, size", [(0, 32, (1, 3)), (1, 12, (3, 2))])
def test_a_batch_of_unequal_prompts_is_the_plain_sampler(worldplay, seed, frames, size):
    prompt = torch.cat([random_prompt(5, 2), random_prompt(3, 0)])
    scene = random_scene(random_pose_string(seed, frames - 1), size)
    plain = torch.cat(list(plain_chunks(worldplay, prompt, frames, None, None, scene)), 2)
    assert_near(generate(worldplay, prompt, conditioning=scene).latents, plain, BAR)


def test_graphs_serve_any_prompt_path_and_depths(worldplay, taped):
    warm_up(worldplay, batch=2, size=(1, 3), graphs=True)
    captured = len(taped)
    prompt, depths = torch.cat([random_prompt(2, 4), random_prompt(8, 1)]), torch.randint(1, 5, (2, 28, 1, 3))
    scene = random_scene("left-9, w-9, right-9", batch=2)
    both = generate(worldplay, prompt, conditioning=scene, verifier=FixedDepths(depths), graphs=True)
    assert len(taped) == captured > 0

    second = PosedScene(scene.image[1:], scene.vision[1:], scene.path)
    options = {"seed": 1, "verifier": FixedDepths(depths[1:]), "merge": False, "graphs": False}
    assert_near(both.latents[1:], generate(worldplay, prompt[1:], conditioning=second, **options).latents, BAR)


def test_the_memory_pass_can_run_ahead_of_the_steps(worldplay):
    """An evaluation times the steps alone in this way."""
    rows = []

    class Ahead(SpeculativeForcing):
        def denoise(self, video, noise, schedule):
            video.write_pending()
            with worldplay.patch_in.register_forward_hook(lambda _, inputs, out: rows.append(out.shape[1])):
                return super().denoise(video, noise, schedule)

    prompt, scene = random_prompt(), random_scene(SHORT)
    ahead = generate(worldplay, prompt, conditioning=scene, method=Ahead(None))
    assert rows == [12] * 8
    assert_near(ahead.latents, generate(worldplay, prompt, conditioning=scene).latents, BAR)


def test_a_switch_is_a_continuation_under_the_new_prompt(worldplay):
    old, new, scene = random_prompt(7, 3), random_prompt(2, 0), random_scene(SHORT)
    switched = generate(worldplay, {0: old, 4: new}, conditioning=scene).latents
    continued = generate(worldplay, new, conditioning=scene, initial_latents=switched[:, :, :4]).latents
    assert_near(switched, continued, BAR)
    assert not torch.allclose(switched, generate(worldplay, old, conditioning=scene).latents, atol=1e-3)


@pytest.mark.parametrize("name", ["TrainingFree", "Oracle", "TemporalDifference", "ChannelVariance"])
def test_verifiers_score_single_latents(worldplay, name):
    verifier = FixedBudget(getattr(verifiers, name)(), (0.5, 0.25, 0))
    depths = generate(worldplay, random_prompt(), conditioning=random_scene(SHORT), verifier=verifier).depths
    assert depths.shape == (1, 8, 1, 3) and depths[:, 4:].flatten().bincount().tolist() == [0, 6, 3, 3]


def test_naive_steps_are_a_shorter_euler_schedule(worldplay):
    prompt, scene = random_prompt(), random_scene(SHORT)
    naive = generate(worldplay, prompt, conditioning=scene, method=methods.NaiveSteps(2, full_first_chunk=False))
    shorter = generate(worldplay, prompt, conditioning=scene, schedule=Schedule.shifted([1, 0.25]))
    assert_near(naive.latents, shorter.latents, BAR)


@torch.no_grad()
def reused(model, prompt, scene, noise):
    """Denoise a first chunk under the step pattern FRRR, with the embedding and the head written out."""
    actions = torch.tensor(scene.path.actions[:4], device=DEVICE)

    def embed(x):
        return model.patch_in(torch.cat([x, scene.inputs(0, 4)[0]], 1).movedim(1, -1))

    with open_video(model, prompt, conditioning=scene) as video:
        residual = video.step(noise, 1000)[1] - embed(noise)
    x = noise
    for step in FOUR_STEPS:
        table = model.modulation(torch.full((4,), step.timestep, device=DEVICE), actions)[:, None, None]
        normed = torch.layer_norm(embed(x) + residual, (TINY.dim,), eps=1e-6) * table[..., -1, :] + table[..., -2, :]
        x = x + ((step.next_sigma or 0) - step.sigma) * model.patch_out(normed).movedim(-1, 1)
    return x


@pytest.mark.parametrize("name", ["Reuse", "TeaCache", "FlowCache", "MotionCache"])
def test_the_caching_methods_lie_between_reuse_and_every_step(worldplay, name):
    prompt, scene, noise = random_prompt(), random_scene("w-1, up-2"), randn(1, 1, 3, 4, 1, 3)

    def run(letters, threshold):
        arguments = {"schedule": letters} if name == "Reuse" else {"schedule": "Fxxx", "threshold": threshold}
        method = getattr(methods, name)(**arguments, full_first_chunk=False)
        return generate(worldplay, prompt, conditioning=scene, noise=noise, method=method).latents

    assert_near(run("FRRR", 1e9), reused(worldplay, prompt, scene, noise[0]), BAR)
    assert_near(run("FFFF", 0), generate(worldplay, prompt, conditioning=scene, noise=noise).latents, BAR)


def test_the_other_methods_run_or_are_refused_by_name(worldplay):
    def run(method):
        return generate(worldplay, random_prompt(), conditioning=random_scene("w-11"), method=method).mean_steps

    assert run(methods.Euler()) == 4
    assert run(methods.VelocityReuse()) == run(methods.SurpriseForcing(2)) == 8 / 3
    assert run(methods.SDVG(random_model(TINY, 1, DEVICE), None, -1, "random")) == 4 / 3
    with pytest.raises(ValueError, match="TaylorSeer works on the parts of a Wan model; got WorldPlay"):
        run(methods.TaylorSeer(2))


def test_fp8_layers_stay_near(worldplay):
    prompt, scene = random_prompt(), random_scene("w-3")
    quantised = with_precision(random_model(TINY, device=DEVICE), "fp8")
    got, want = (generate(model, prompt, conditioning=scene).latents for model in (quantised, worldplay))
    assert 0 < (got - want).norm() / want.norm() < 0.1


@pytest.mark.parametrize(
    "options, message",
    [
        ({"window": Window(4, 0, 24)}, "its window is always"),
        ({"window": Window()}, "its window is always"),
        ({"attention": "int8"}, "WorldPlay takes no attention='int8'"),
        ({"clean_pass": False}, "takes no clean_pass=False"),
        ({"keep_sink": False}, "takes no keep_sink=False"),
        ({"initial_latents": torch.zeros(1, 3, 1, 1, 3, device=DEVICE)}, "takes no leading frame"),
        ({"verifier": TrainingFree(), "refresh": KVRefresh()}, "WorldPlay draws none"),
        ({"noise": torch.zeros(4, 1, 3, 8, 1, 3, device=DEVICE)}, r"noise must be \[steps=1"),
        ({"frames": 12}, "at most the 8 that conditioning covers"),
        ({"conditioning": None}, "needs an image and a camera path"),
    ],
)
def test_what_it_lacks_is_refused(worldplay, options, message):
    with pytest.raises(ValueError, match=message):
        generate(worldplay, random_prompt(), **{"conditioning": random_scene(SHORT)} | options)


def test_inputs_of_another_model_are_refused(worldplay):
    scene = random_scene(SHORT)
    for image, vision, message in [
        (randn(1, 4, 1, 1, 3), scene.vision, "the model's 3 channels; got 4"),
        (scene.image, randn(1, 5, 5), "at most 4 rows; got 5"),
        (scene.image, randn(1, 3, 6), "vision_dim=5"),
    ]:
        with pytest.raises(ValueError, match=message):
            generate(worldplay, random_prompt(), conditioning=PosedScene(image, vision, scene.path))
    for prompt, message in [(random_prompt(0, 2), "must have words"), (random_prompt(2, 5), "4 rows of glyphs")]:
        with pytest.raises(ValueError, match=message):
            generate(worldplay, prompt, conditioning=scene)
    lingbots = Scene(randn(1, 4, 4, 2, 2), Camera(poses_from_actions("forward 12")))
    with pytest.raises(TypeError, match="must be a PosedScene for this model; got Scene"):
        generate(worldplay, random_prompt(), conditioning=lingbots)
    with pytest.raises(ValueError, match="WorldPlay cannot serve an Engine"):
        Engine(worldplay)


def test_a_bad_switch_is_refused_and_the_video_goes_on(worldplay):
    chunks = stream(worldplay, random_prompt(), conditioning=random_scene(SHORT))
    next(chunks)
    with pytest.raises(ValueError, match="4 rows of glyphs"):
        chunks.switch(random_prompt(2, 5))
    assert next(chunks).start == 4
