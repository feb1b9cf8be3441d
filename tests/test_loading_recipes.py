"""A recipe's settings reach every entry point, and keywords override them."""

import json

import pytest
import torch
from support import assert_near

from specforce import Engine, KVRefresh, Pipeline, generate
from specforce.context import ShortCleanPass
from specforce.engine import model_identity
from specforce.jobs.runner import JobRunner
from specforce.models.precision import precision_of
from specforce.verifiers import FixedBudget, TrainingFree

CHOSEN = {"verifier": FixedBudget(TrainingFree(), (0, 0.25, 0.5)), "refresh": KVRefresh(), "context": ShortCleanPass(0)}


def write_recipe(path, model, **changes):
    options = {"keep": [0, 0.25, 0.5], "refresh": "first-layer"}
    content = {"format": "specforce-calibration", "version": 2, **model_identity(model, "demo")}
    path.write_text(
        json.dumps(content | {"name": "training-free", "options": options, "context": ["short-clean:0"]} | changes)
    )
    return path


@pytest.mark.parametrize(
    "given, expected",
    [
        ({}, CHOSEN),
        ({"context": ()}, CHOSEN | {"context": ()}),
        ({"verifier": None}, {"verifier": None, "context": CHOSEN["context"]}),
    ],
)
def test_in_a_pipeline_and_an_engine(demo, tmp_path, given, expected):
    recipe = write_recipe(tmp_path / "recipe.json", demo.model)
    prompt, shape = demo.encode_prompt("a red ball"), {"size": (8, 8), "window": demo.window}
    want = generate(demo.model, prompt, frames=9, **shape, **expected).latents
    pipe = Pipeline.from_pretrained("demo", device=demo.model.device, dtype=demo.model.dtype, recipe=recipe)
    assert torch.equal(pipe(prompt, frames=9, **shape, **given).latents, want)
    for engine in (
        pipe.engine(**shape, **given),
        demo.engine(recipe=recipe, **shape, **given),
        Engine(demo.model, recipe=recipe, **shape, **given),
    ):
        with engine:
            id = engine.add(prompt)
            assert_near(torch.cat([engine.step()[id].latents for _ in range(3)], 2), want, 1e-4)


def test_its_precision_is_applied_or_refused(demo, tmp_path):
    recipe = write_recipe(tmp_path / "recipe.json", demo.model, precision="fp8")
    assert precision_of(Pipeline.from_pretrained("demo", recipe=recipe).model) == "fp8"
    assert precision_of(Pipeline.from_pretrained("demo", recipe=recipe, precision="native").model) == "native"
    with pytest.raises(ValueError, match='sets precision="fp8"'):
        Engine(demo.model, recipe=recipe)


def test_other_weights_need_saying_so(demo, tmp_path):
    recipe = write_recipe(tmp_path / "recipe.json", demo.model)
    with pytest.raises(ValueError, match="other_weights=True"):
        Pipeline.from_pretrained("demo-pan", recipe=recipe)
    assert Pipeline.from_pretrained("demo-pan", recipe=recipe, other_weights=True).verifier.keep == (0, 0.25, 0.5)


def test_its_attention_is_applied_unless_a_keyword_overrides_it(demo, tmp_path):
    recipe = write_recipe(tmp_path / "recipe.json", demo.model, attention="int8", options={"keep": [0, 0.25, 0.5]})
    pipe = Pipeline.from_pretrained("demo", device=demo.model.device, dtype=demo.model.dtype, recipe=recipe)
    options = {"frames": 3, "size": (8, 8)}
    assert pipe("a red ball", **options).saturation == 0  # only an 8-bit cache has one
    assert pipe("a red ball", attention="auto", **options).saturation is None
    with Engine(demo.model, recipe=recipe, size=(8, 8), window=demo.window) as engine:
        id = engine.add(demo.encode_prompt("a red ball"))
        assert engine.step()[id].saturation == 0
    assert JobRunner(pipe).attention == "int8"
