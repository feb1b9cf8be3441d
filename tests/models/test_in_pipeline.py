"""LoRAs, base folders and a checkpoint's settings, through the pipeline and the command line."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import DEVICE, TINY, checkpoint_of, save_folder, status

from specforce import Pipeline, load_model
from specforce.engine import FOUR_STEPS
from specforce.engine.schedule import Schedule
from specforce.engine.window import Window
from specforce.models.families import PRESETS, random_model
from specforce.models.wan.text import TextEncoder
from specforce.models.wan.vae import WanVae
from specforce.pipeline import WanDecoder

CPU = torch.device("cpu")
LAYER = "blocks.0.self_attn.v"
SMALL = "generate red --frames 6 --size 16x16 --dtype float32"


def test_a_presets_lora_stays_beside_a_users(hub):
    (folder,) = hub.glob("*LongLive*/snapshots/*/models")
    down = torch.randn(2, 128)
    up = torch.randn(128, 2)
    style = {f"{LAYER}.lora_A.weight": down, f"{LAYER}.lora_B.weight": up}
    own_down, own_up = torch.load(folder / "lora.pt")["generator_lora"].values()
    base = torch.load(folder / "longlive_base.pt")["generator"][f"model.{LAYER}.weight"]
    own = own_up @ own_down

    def check(change, **options):
        model = Pipeline.from_pretrained("longlive", **options).model
        torch.testing.assert_close(checkpoint_of(model)[f"{LAYER}.weight"], base + change)

    check(own + up @ down, lora=style)
    check(own + 1.5 * up @ down, lora=[(style, 0.5)], lora_alpha=6)
    check(2 * own, lora_alpha=8)
    check(up @ down, lora={"generator_lora": style})
    check(up @ down, lora=["none", style], weights=folder / "longlive_base.pt")
    with pytest.raises(ValueError, match="not fetched for local weights"):
        check(up @ down, lora=style, weights=folder / "longlive_base.pt")


def test_loras_and_timesteps_on_the_command_line(demo, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shifts = [torch.randn(demo.model.config.dim) for _ in range(2)]
    for name, shift in zip(("a:0.5.safetensors", "b.safetensors"), shifts, strict=True):
        save_file({f"{LAYER}.diff_b": shift}, name)
    command = f"{SMALL} --lora a:0.5.safetensors --lora-strength -0.25 --lora b.safetensors"
    assert status(f"{command} --timesteps 1000,500 --first-timesteps 1000,750,250 -o out.safetensors") == 0

    first = Schedule((1000, 937.5, 625), (1, 0.9375, 0.625), (1, 0.9375, 0.625))
    schedule = Schedule((1000, 5000 / 6), (1, 5 / 6), (1, 5 / 6), first)
    lora = {f"{LAYER}.diff_b": shifts[1] - shifts[0] / 4}
    pipe = Pipeline.from_pretrained("demo", device=DEVICE, dtype=torch.float32, lora=lora, schedule=schedule)
    want = pipe("red", frames=6, size=(8, 8)).latents
    torch.testing.assert_close(load_file("out.safetensors", DEVICE)["latents"], want, atol=1e-3, rtol=0)

    for more, message in [
        ("-o a:0.5.safetensors", "would overwrite an input"),
        ("-o b.safetensors", "would overwrite an input"),
        ("--lora-strength 1 --lora-strength 2", "must follow the --lora"),
        ("--timesteps 500,1000", "falling timesteps"),
        ("--timesteps 1,0.5", "falling timesteps"),
        ("--shift 8", "need --timesteps"),
    ]:
        assert status(f"{command} {more}") != 0
        assert message in capsys.readouterr().err


def test_a_checkpoint_by_path_needs_its_window(model, tmp_path):
    config = save_folder(model, tmp_path) / "config.json"
    for said in ({}, {"local_attn_size": 9, "sink_size": 1}):
        config.write_text(json.dumps(json.loads(config.read_text()) | said))
        with pytest.raises(ValueError, match=r"does not say its window.*--window.*--timesteps"):
            Pipeline.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"does not say its steps.*--timesteps"):
        Pipeline.from_pretrained(tmp_path, window=Window(1, 0, 21))
    assert Pipeline.from_pretrained(tmp_path, window=Window(1, 0, 21), schedule=FOUR_STEPS).window == Window(1, 0, 21)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_frame_per_block": 2}))
    assert Pipeline.from_pretrained(tmp_path, schedule=FOUR_STEPS).window == Window(2, 1, 9)


def test_wan_2_2_has_latents_of_16_pixels(tmp_path):
    save_folder(random_model(replace(TINY, in_dim=48, out_dim=48)), tmp_path)
    pipe = Pipeline.from_pretrained(tmp_path, window=Window(3, 3, 12), schedule=FOUR_STEPS)
    assert pipe.size == pipe.preset.units.latent_size((480, 832)) == (30, 52)


def test_a_live_modules_config_applies():
    sizes = {"attention_head_dim": 64, "num_attention_heads": 2, "ffn_dim": 16, "num_layers": 1, "text_dim": 8}
    theirs = pytest.importorskip("diffusers").WanTransformer3DModel(**sizes, eps=1e-3)
    for source in (theirs, torch.nn.ModuleDict({"model": theirs})):
        config = load_model(source).config
        assert (config.num_heads, config.eps) == (2, 1e-3)


@pytest.mark.parametrize("name", ["self-forcing", "causal-forcing", "causal-forcing-framewise", "lingbot-world"])
def test_a_published_file_by_path_gets_its_presets_settings(hub, name):
    preset = PRESETS[name]
    (snapshot,) = hub.glob(f"*{preset.repo.replace('/', '--')}/snapshots/*")
    assert Pipeline.from_pretrained(snapshot / (preset.file or "")).preset is preset


def test_two_presets_files_of_one_name_are_not_guessed_at(hub):
    shutil.copy(next(hub.glob("*/snapshots/*/framewise/causal_forcing.pt")), ".")
    with pytest.raises(ValueError, match="does not say its window"):
        Pipeline.from_pretrained("causal_forcing.pt")


def test_a_missing_part_is_found_before_the_generator_is_fetched(hub, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda repo: ["tokenizer/tokenizer.json"])
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: pytest.fail("it was fetched"))
    with pytest.raises(OSError, match=r"cannot fetch Wan-AI.*lacks vae"):
        Pipeline.from_pretrained("self-forcing")


def wan_vae_name(name):
    """Return the name in Wan's WanVAE_ of a tensor of diffusers' VAE."""
    for stage in range(4):
        name = name.replace(f"up_blocks.{stage}.upsamplers.0", f"upsamples.{4 * stage + 3}")
        for i in range(3):
            name = name.replace(f"up_blocks.{stage}.resnets.{i}", f"upsamples.{4 * stage + i}")
    pairs = """.norm1:.residual.0 .conv1:.residual.2 .norm2:.residual.3 .conv2:.residual.6 conv_shortcut:shortcut
        down_blocks:downsamples mid_block.resnets.0:middle.0 mid_block.attentions.0:middle.1 conv_in:conv1
        mid_block.resnets.1:middle.2 norm_out:head.0 conv_out:head.2 post_quant_conv:conv2 quant_conv:conv1"""
    for pair in pairs.split():
        name = name.replace(*pair.split(":"))
    return name


def test_wans_own_repository_equals_the_diffusers_folder(hub, tmp_path):
    from diffusers import AutoencoderKLWan

    (base,) = hub.glob("*Wan-AI*Diffusers/snapshots/*")
    theirs = Pipeline.from_pretrained("self-forcing", base=base)
    vae = AutoencoderKLWan(base_dim=4)
    vae.save_pretrained(tmp_path / "diffusers" / "vae")
    theirs.codec = WanDecoder.load(tmp_path / "diffusers", CPU, torch.float32)
    shutil.copytree(base / "tokenizer", tmp_path / "google" / "umt5-xxl")
    shutil.copy(next(hub.glob("*Wan-AI*/snapshots/*/*.pth")), tmp_path)
    tensors = {wan_vae_name(name): x for name, x in vae.state_dict().items()}
    torch.save(tensors, tmp_path / "Wan2.1_VAE.pth")

    options = {"frames": 6, "size": (2, 2), "verifier": None, "image": torch.randint(256, (16, 16, 3)).byte()}
    ours = Pipeline.from_pretrained("self-forcing", base=tmp_path)
    assert torch.equal(ours("a fox", **options).frames, theirs("a fox", **options).frames)
    del tensors["decoder.head.2.bias"]
    torch.save(tensors, tmp_path / "Wan2.1_VAE.pth")
    with pytest.raises(ValueError, match=r"Wan2\.1_VAE\.pth do not fit the model; missing: decoder\.conv_out\.bias"):
        WanDecoder.load(tmp_path, CPU, torch.float32)


def test_pictures_are_encoded_in_float32(hub):
    (base,) = hub.glob("*Wan-AI*Diffusers/snapshots/*")
    pixels = torch.rand(1, 3, 5, 16, 16) * 2 - 1
    narrow = WanVae.load(base, CPU, torch.bfloat16)
    latents, _ = narrow.encode(pixels, None)
    assert torch.equal(latents, WanVae.load(base, CPU, torch.float32).encode(pixels, None)[0])
    assert narrow.decode(latents, None)[0].dtype == torch.bfloat16


def test_token_ids_are_those_of_tokenizer_json(hub, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    (base,) = hub.glob("*Wan-AI*Diffusers/snapshots/*")
    pieces = ("<pad>", "</s>", "<s>", "<unk>", "\u2581", "a")  # umT5's order
    tokenizer = Tokenizer(models.Unigram([(piece, 0.0) for piece in pieces], 3))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    (tmp_path / "tokenizer").mkdir()
    tokenizer.save(str(tmp_path / "tokenizer" / "tokenizer.json"))
    (tmp_path / "tokenizer" / "tokenizer_config.json").write_text('{"tokenizer_class": "T5Tokenizer", "extra_ids": 0}')
    encoder = TextEncoder(tmp_path / "tokenizer", base / "text_encoder", CPU, torch.float32, 512, True)
    assert encoder.tokenizer(["a \U0001f98a", "a"], padding=True).input_ids == [[4, 5, 4, 3, 1], [4, 5, 1, 0, 0]]


@pytest.mark.parametrize("timesteps", ["1000", "1000,500", "1000,900,750,500,250,100"])
def test_a_report_counts_the_steps_that_were_given(tmp_path, capsys, timesteps):
    steps = len(timesteps.split(","))
    assert status(f"{SMALL} --timesteps {timesteps} --mean-steps {steps} --json -o", tmp_path / "out.gif") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["depth_shares"] == [0] * (steps - 1) + [1]
    assert report["mean_steps"] == steps
