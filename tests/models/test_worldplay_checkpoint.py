"""Loading HY-WorldPlay."""

import json

import pytest
import torch
from safetensors.torch import save_file
from support.worldplay import TINY, checkpoint_of

from specforce import load_model
from specforce.models.families import outline, random_model
from specforce.models.hy_worldplay.checkpoint import checkpoint_views, read_config
from specforce.models.hy_worldplay.config import WorldPlayConfig

CONFIG = {"heads_num": 2, "rope_dim_list": [4, 14, 14], "rope_theta": 300, "patch_size": [1, 1, 1], "_class_name": "x"}


@pytest.fixture(scope="module")
def tensors():
    return checkpoint_of(random_model(TINY))


def save(folder, tensors, config=CONFIG):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_the_published_sizes_need_no_config():
    with checkpoint_views(outline(WorldPlayConfig(), torch.bfloat16)) as views:
        assert (len(views), sum(view.numel() for view in views.values())) == (1905, 8_557_933_856)
        assert read_config("it", {name: list(view.shape) for name, view in views.items()}, None) == WorldPlayConfig()


def test_a_repository_its_folder_and_its_file_load_alike(tmp_path, tensors):
    folder = save(tmp_path / "ar_distilled_action_model", tensors)
    for path in (tmp_path, folder, folder / "model.safetensors"):
        model = load_model(path)
        assert (model.config.rope_base, model.config.rope_split) == (300, (4, 14, 14))
        assert all(torch.equal(x, tensors[name]) for name, x in checkpoint_of(model).items())


@pytest.mark.parametrize(
    "config, message",
    [
        (None, "needs a config.json with rope_dim_list"),
        (CONFIG | {"heads_num": 4}, "sets heads_num=4, but the tensors have 2"),
        (CONFIG | {"patch_size": [1, 2, 2]}, "patch_size=.* cannot be applied"),
        (CONFIG | {"rope_dim_list": [16, 56, 56]}, "add up to a head's 32"),
        (CONFIG | {"rope_theta": "256"}, "rope_base must be a positive number"),
    ],
)
def test_a_setting_that_does_not_fit_is_refused(tmp_path, tensors, config, message):
    with pytest.raises(ValueError, match=message):
        load_model(save(tmp_path, tensors, config))


@pytest.mark.parametrize(
    "left_out, message",
    [
        ("blocks.1.norm2.bias", "missing: txt_in.individual_token_refiner.blocks.1.norm2.bias"),
        ("byt5_in", "not a whole HY-WorldPlay generator; missing: byt5_in.fc1.weight"),
        ("prope", "like HunyuanVideo itself"),
    ],
)
def test_a_missing_tensor_is_named(tmp_path, tensors, left_out, message):
    with pytest.raises(ValueError, match=message):
        load_model(save(tmp_path, {name: x for name, x in tensors.items() if left_out not in name}))
