import json

import pytest
import torch
from safetensors.torch import save_file
from support import DEVICE, checkpoint_of, save_folder

from specforce import load_model
from specforce.models.families import family_of, outline, shapes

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
        ("config.json", lambda data: b"{}", "not a Wan config: it lacks num_heads"),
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
    with pytest.raises(FileNotFoundError, match=r"has no diffusion_pytorch_model\.safetensors"):
        load_model(tmp_path)
    with pytest.raises(ValueError, match=r"dtype must be one of .* got torch\.int8"):
        load_model(tmp_path, dtype=torch.int8)
    with pytest.raises(ValueError, match="cuda:99 is not there"):
        load_model(tmp_path, device="cuda:99")


def same(loaded, expected):
    got = checkpoint_of(loaded)
    return got.keys() == expected.keys() and all(
        torch.allclose(got[name], x, atol=1e-6) for name, x in expected.items()
    )


@pytest.mark.parametrize("rename", ["model.{}", "model._fsdp_wrapped_module.{}", "_orig_mod.diffusion_model.{}", "{}"])
def test_releases_with_wrappers_and_no_config(model, tmp_path, rename):
    wanted = checkpoint_of(model)
    tensors = {rename.format(name).replace(".ffn", "._checkpoint_wrapped_module.ffn"): x for name, x in wanted.items()}
    save_file(tensors, tmp_path / "A.SafeTensors")
    torch.save({"generator_ema": tensors, "critic": {"x": torch.ones(1)}, "step": 7}, tmp_path / "a.pt")
    for source in (tmp_path / "A.SafeTensors", tmp_path / "a.pt", tensors, {"generator": tensors}):
        assert same(load_model(source, num_heads=3), wanted)


def test_it_never_guesses(model, tmp_path):
    tensors = checkpoint_of(model)
    both = {"generator": {name: x * 0 for name, x in tensors.items()}, "generator_ema": tensors}
    assert same(load_model(both, entry="generator_ema", num_heads=3), tensors)
    for source, options, message in [
        (both, {}, "several generators, generator and generator_ema"),
        (both, {"entry": "ema"}, "no entry ema; it has generator, generator_ema"),
        (tensors, {}, "give num_heads"),
        (save_folder(model, tmp_path), {"num_heads": 1}, "num_heads must be 3"),
        (tensors | {"model.head.head.bias": torch.ones(12)}, {}, "head.head.bias is in the state dict twice"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_model(source, **options)


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_a_pickle_runs_no_code_and_a_cut_one_is_named(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"generator": checkpoint_of(model), "extra": Trap()}, "trap.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "trap.pt").read_bytes()[:-500])
    for file, message in (("trap.pt", "could run code"), ("cut.pt", "cut.pt is not a whole file")):
        with pytest.raises(ValueError, match=message):
            load_model(file)
    assert not (tmp_path / "sprung").exists()


def test_a_diffusers_folder_and_a_live_module_under_peft(model, tmp_path):
    diffusers, peft = pytest.importorskip("diffusers"), pytest.importorskip("peft")
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

    theirs = diffusers.WanTransformer3DModel(
        num_attention_heads=3, attention_head_dim=32, in_channels=3, out_channels=3, text_dim=10, freq_dim=16,
        ffn_dim=80, num_layers=2,
    )  # fmt: skip
    theirs.load_state_dict(convert_wan_transformer_to_diffusers(checkpoint_of(model)))
    theirs.save_pretrained(tmp_path / "transformer", max_shard_size="300KB")
    assert_loads(tmp_path, model)

    adapted = peft.get_peft_model(
        theirs,
        peft.LoraConfig(r=4, lora_alpha=6, target_modules=["to_k", "to_out.0", "net.2"], init_lora_weights=False),
    )
    ours = load_model(adapted, num_heads=3, lora_alpha=6)
    assert not same(ours, checkpoint_of(model))
    assert same(ours, checkpoint_of(load_model(adapted.merge_and_unload(), num_heads=3)))


def test_every_entry_of_a_lora_is_applied_or_named(model):
    wanted, (up, down, shift) = checkpoint_of(model), (torch.randn(96, 2), torch.randn(2, 96), torch.randn(96))
    layer = "diffusion_model.blocks.1.self_attn.k"
    lora = {
        f"{layer}.lora_up.weight": up,
        f"{layer}.lora_down.weight": down,
        f"{layer}.alpha": torch.tensor(1),
        f"{layer}.diff_b": shift,
    }
    loaded = load_model(wanted, {"generator_lora": lora}, num_heads=3)
    for change, message in [
        ({f"{layer}.dora_scale": shift}, r"is a DoRA \(blocks.1.self_attn.k.dora_scale"),
        ({"blocks.0.ffn.0.lora_A.weight": down}, "left over: blocks.0.ffn.0.lora_A"),
        (
            {f"{layer}.lora_up.weight": up.repeat(2, 1), f"{layer}.lora_down.weight": down.repeat(1, 2)},
            r"self_attn.k.weight by \[192, 2\] x \[2, 192\], but that is \[96, 96\]",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            load_model(wanted, lora | change, num_heads=3)
    wanted["blocks.1.self_attn.k.weight"] += up @ down / 2
    wanted["blocks.1.self_attn.k.bias"] += shift
    assert same(loaded, wanted)


@pytest.mark.parametrize(
    "config, tensors, parameters", [(shapes()["14b"], 1095, 14_288_491_584), (shapes()["lingbot"], 1071, 1_709_502_016)]
)
def test_published_shapes_are_read_off_the_tensors(monkeypatch, config, tensors, parameters):
    family = family_of(config)
    with family.checkpoint_views(outline(config, torch.bfloat16)) as views:
        weights = {name: x.reshape(family.stored_shape(name, x)) for name, x in views.items()}
    assert (len(weights), sum(x.numel() for x in weights.values())) == (tensors, parameters)
    monkeypatch.setattr("specforce.models.loading.checkpoint.allocate", lambda model, device: model)
    assert load_model(weights).config == config
