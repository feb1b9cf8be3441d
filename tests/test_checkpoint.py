import json

import pytest
import torch
from safetensors.torch import save_file
from support import DEVICE, checkpoint_of, save_folder

from specforce import load_model

WEIGHTS = "diffusion_pytorch_model.safetensors"


def assert_loads(folder, model):
    loaded = load_model(folder, device=DEVICE)
    assert loaded.config == model.config
    assert all(torch.equal(a, b) for a, b in zip(loaded.parameters(), model.parameters(), strict=True))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_people_save_it(model, tmp_path, encoding):
    config = save_folder(model, tmp_path) / "config.json"
    config.write_text(f"\n{config.read_text()}\n\n", encoding, newline="\r\n")
    assert_loads(str(tmp_path), model)


def test_shards(model, tmp_path):
    (save_folder(model, tmp_path) / WEIGHTS).unlink()
    tensors = checkpoint_of(model)
    shards = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in set(shards.values()):
        save_file({name: x for name, x in tensors.items() if shards[name] == file}, tmp_path / file)
    index = tmp_path / f"{WEIGHTS}.index.json"
    index.write_text(json.dumps({"weight_map": shards}))
    assert_loads(tmp_path, model)
    index.write_text(json.dumps({"weight_map": {"x": "../elsewhere.safetensors"}}))
    with pytest.raises(ValueError, match="files in its own folder"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"blocks.1.ffn.0.bias": None}, "missing: blocks.1.ffn.0.bias"),
        ({"img_emb.proj": torch.ones(1)}, "left over: img_emb.proj"),
        ({"head.modulation": torch.ones(2, 96)}, r"head.modulation is \[2, 96\], expected \[1, 2, 96\]"),
        ({"head.head.bias": torch.ones(12).char()}, "head.head.bias .* must be a float"),
    ],
)
def test_a_bad_tensor_is_named(model, tmp_path, change, message):
    tensors = {name: x for name, x in (checkpoint_of(model) | change).items() if x is not None}
    with pytest.raises(ValueError, match=message):
        load_model(save_folder(model, tmp_path, tensors))


@pytest.mark.parametrize(
    "file, damage, message",
    [
        (WEIGHTS, lambda data: data[:-100], "is not a whole safetensors file"),
        ("config.json", lambda data: data[:-3], "config.json is not valid JSON"),
        ("config.json", lambda data: b"{}", "not a Wan config: it lacks dim"),
        ("config.json", lambda data: data.replace(b'"num_heads": 3', b'"num_heads": 5'), "dim must divide into"),
        ("config.json", lambda data: data.replace(b'"dim": 96', b'"dim": "96"'), "dim must be an integer"),
    ],
)
def test_a_damaged_file_is_named(model, tmp_path, file, damage, message):
    path = save_folder(model, tmp_path) / file
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path)


def test_bad_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        load_model(tmp_path)
    with pytest.raises(ValueError, match=r"dtype must be one of .* got torch\.int8"):
        load_model(tmp_path, dtype=torch.int8)
    with pytest.raises(ValueError, match="cuda:99 is not there"):
        load_model(tmp_path, device="cuda:99")
