"""Quantised checkpoints, other layouts, and the settings of a config."""

import json
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import save_file
from support import checkpoint_of, save_folder

from specforce import load_model
from specforce.models.loading.checkpoint import checkpoint_config
from specforce.models.loading.hub import fetch_file

pytestmark = pytest.mark.quick
LAYER = "blocks.0.ffn.0"


def marker(**settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("style", ["plain", "scale_weight", "weight_scale", "rows"])
def test_fp8_is_weight_times_scale(model, tmp_path, dtype, style):
    stored = {name: x.to(dtype) for name, x in checkpoint_of(model).items()}
    want = {name: x.float() for name, x in stored.items()}
    scale = {"plain": torch.tensor(1.0), "rows": torch.rand(80, 1)}.get(style, torch.tensor(0.37))
    want[f"{LAYER}.weight"] *= scale
    stored |= {
        "plain": {},
        "rows": {f"{LAYER}.weight_scale": scale},
        "scale_weight": {
            f"{LAYER}.scale_weight": scale,
            f"{LAYER}.scale_input": torch.tensor(2.0),
            "scaled_fp8": torch.zeros(0, dtype=dtype),
        },
        "weight_scale": {
            f"{LAYER}.weight_scale": scale,
            f"{LAYER}.input_scale": torch.tensor(2.0),
            f"{LAYER}.comfy_quant": marker(format=str(dtype).removeprefix("torch.")),
        },
    }[style]
    save_file({f"model.diffusion_model.{name}": x for name, x in stored.items()}, tmp_path / "fp8.safetensors")
    want[f"{LAYER}.weight"] += 1
    loaded = load_model(tmp_path / "fp8.safetensors", {f"{LAYER}.diff": torch.ones(80, 96)}, num_heads=3)
    torch.testing.assert_close(checkpoint_of(loaded), want, atol=0, rtol=0)


@pytest.mark.parametrize(
    "extra, header, kind",
    [
        ({"comfy_quant": marker(format="nvfp4")}, None, "as nvfp4"),
        ({"comfy_quant": marker(format="float8_e4m3fn", convrot=True)}, None, "with convrot=True"),
        ({}, {"_quantization_metadata": json.dumps({"layers": {LAYER: {"format": "mxfp8"}}})}, "as mxfp8"),
        ({"scale_weight": torch.ones(80, 3, 1)}, None, "in blocks"),
        ({"_weight_qdata": torch.ones(80, 96).char()}, None, "by torchao"),
    ],
)
def test_other_quantisations_are_named(model, tmp_path, extra, header, kind):
    tensors = checkpoint_of(model) | {f"{LAYER}.{name}": x for name, x in extra.items()}
    save_file(tensors, tmp_path / "q.safetensors", header)
    with pytest.raises(ValueError, match=rf"q\.safetensors is quantised {kind}.*16-bit or FP8"):
        load_model(tmp_path / "q.safetensors")


def test_gguf_and_torchao_tensors_are_named(model, tmp_path):
    (tmp_path / "wan-Q4.gguf").write_bytes(b"GGUF\x03\0\0\0" + bytes(16))
    with pytest.raises(ValueError, match=r"wan-Q4\.gguf is a GGUF file.*16-bit or FP8"):
        load_model(tmp_path)
    subclass = type("Int8Tensor", (torch.Tensor,), {"__module__": "torchao.quantization"})
    with pytest.raises(ValueError, match="is quantised by torchao"):
        load_model(checkpoint_of(model) | {f"{LAYER}.weight": torch.ones(80, 96).as_subclass(subclass)})


def test_a_folder_with_one_file(model, tmp_path):
    weights = checkpoint_of(model)
    torch.save({"generator": {f"model.{name}": x for name, x in weights.items()}}, tmp_path / "model.pt")
    torch.testing.assert_close(checkpoint_of(load_model(tmp_path, num_heads=3)), weights)
    (tmp_path / "other.pt").touch()
    with pytest.raises(FileNotFoundError, match=r"one of model\.pt, other\.pt"):
        load_model(tmp_path)


def with_settings(model, folder, **settings):
    config = save_folder(model, folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return folder


@pytest.mark.parametrize(
    "name, value",
    [
        ("patch_size", [2, 2, 1]),
        ("qk_norm", False),
        ("qk_norm", "rms_norm"),
        ("cross_attn_norm", False),
        ("model_type", "vace"),
        ("model_type", "i2v"),
        ("window_size", [128, 128]),
        ("image_dim", 1280),
        ("attention_head_dim", 16),
        ("rope_theta", 256),
        ("rope_scale", 2),
    ],
)
def test_a_setting_that_cannot_be_applied_is_refused(model, tmp_path, name, value):
    with_settings(model, tmp_path, **{name: value})
    usual = tmp_path / "diffusion_pytorch_model.safetensors"
    (tmp_path / "model.safetensors").hardlink_to(usual)
    for source in (tmp_path, usual, tmp_path / "model.safetensors"):
        with pytest.raises(ValueError, match=rf"config\.json sets {name}="):
            load_model(source)


def test_harmless_settings_load(model, tmp_path):
    settings = {"rope_theta": 10000.0, "qk_norm": True, "_class_name": "WanModel", "dtype": "bf16", "a_feature": None}
    assert checkpoint_config(with_settings(model, tmp_path, **settings)) == load_model(tmp_path).config == model.config


@pytest.mark.parametrize("name", ["model.safetensors", "longlive_base.pt"])
def test_a_git_lfs_pointer_is_named(model, tmp_path, name):
    (tmp_path / name).write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 5676334208\n"
    )
    for arguments in [(tmp_path,), (tmp_path / name,), (checkpoint_of(model), tmp_path / name)]:
        with pytest.raises(ValueError, match="is a Git LFS pointer"):
            load_model(*arguments, num_heads=3)


def test_a_hubs_error_keeps_its_cause(monkeypatch):
    error = OSError("401 Client Error. (Request ID: 1)\n\nCannot access gated repo for url x.")
    monkeypatch.setattr(pytest.importorskip("huggingface_hub"), "hf_hub_download", Mock(side_effect=error))
    with pytest.raises(OSError, match=r"cannot fetch a/b .*gated repo"):
        fetch_file("a/b", "c", "weights")
