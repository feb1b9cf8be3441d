"""LoRAs as PEFT and diffusers build and save them, and as kohya and ComfyUI spell them."""

import copy
import json
import re
import tempfile

import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from support import checkpoint_of

from specforce import load_model

diffusers = pytest.importorskip("diffusers")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:::peft")
LAYER = "blocks.1.self_attn.k"


def peer():
    torch.manual_seed(0)
    return diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, in_channels=3, out_channels=3, text_dim=10, freq_dim=16,
        ffn_dim=20, num_layers=2, rope_max_seq_len=8,
    ).eval()  # fmt: skip


@torch.no_grad()
def output(module):
    random = torch.Generator().manual_seed(1)
    latents = torch.randn(1, 3, 2, 4, 4, generator=random)
    text = torch.randn(1, 5, 10, generator=random)
    return module.eval()(hidden_states=latents, timestep=torch.tensor([500]), encoder_hidden_states=text).sample


def loaded_output(*args, **options):
    """diffusers' own network, on the weights that we merged."""
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

    weights = checkpoint_of(load_model(*args, num_heads=2, **options))
    plain = peer()
    plain.load_state_dict(convert_wan_transformer_to_diffusers(weights))
    return output(plain)


def assert_same(got, want):
    torch.testing.assert_close(got, want, atol=3e-5, rtol=0)


@torch.no_grad()
def train(module):
    for weight in module.parameters():
        if weight.requires_grad:
            weight.add_(torch.randn_like(weight) / 10)
    return module


def config(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": ["to_k", "net.2"]} | options)


def adapted(name="default", **options):
    return train(peft.get_peft_model(peer(), config(**options), adapter_name=name))


def second_adapter(module):
    module.add_adapter("second", config(r=2, target_modules=["to_k", "to_v"]))
    module.set_adapter("second")
    train(module)


def both_adapters(module):
    first = module.active_adapter
    second_adapter(module)
    module.base_model.set_adapter([first, "second"])


def set_scale(module):
    for layer in module.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.set_scale(module.active_adapter, 0.3)


STATES = {
    "plain": lambda module: None,
    "merged": lambda module: module.merge_adapter(),
    "disabled": lambda module: module.base_model.disable_adapter_layers(),
    "merged, then disabled": lambda module: (module.merge_adapter(), module.base_model.disable_adapter_layers()),
    "another is active": second_adapter,
    "two are active": both_adapters,
    "scaled": set_scale,
}
PLAIN = {
    "r": st.integers(1, 4),
    "lora_alpha": st.sampled_from([1, 2.5, 12]),
    "target_modules": st.sampled_from(
        [["to_q", "to_out.0"], ["to_k", "patch_embedding", "time_proj"], r".*1\.ffn\.net\.(0\.proj|2)"]
    ),
    "use_rslora": st.booleans(),
    "rank_pattern": st.sampled_from([{}, {"attn2.to_q": 2, "net.2": 3}, {r"^blocks\.0\..*": 1}]),
    "alpha_pattern": st.sampled_from([{}, {"to_k": 3, "proj": 5}, {r"^blocks\.1\..*": 7}]),
    "lora_dropout": st.sampled_from([0.0, 0.5]),
    "lora_bias": st.booleans(),
    "bias": st.sampled_from(["none", "lora_only", "all"]),
    "modules_to_save": st.sampled_from([None, ["proj_out"], ["text_embedder", "norm_q"]]),
    "init_lora_weights": st.sampled_from([True, False, "gaussian"]),
}
VARIANTS = [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"init_lora_weights": "olora"}]
BY_NAME = r"use_dora|Dora|init_lora_weights='(pissa|olora)'"


@settings(max_examples=25, phases=[Phase.explicit, Phase.generate])
@given(
    options=st.fixed_dictionaries(PLAIN),
    variant=st.sampled_from([{}] * 6 + VARIANTS),
    state=st.sampled_from(list(STATES)),
    name=st.sampled_from(["default", "style"]),
)
@example(options={}, variant=VARIANTS[0], state="merged", name="default")
@example(options={}, variant=VARIANTS[0], state="merged, then disabled", name="default")
@example(options={}, variant=VARIANTS[1], state="plain", name="default")
@example(options={"bias": "all", "modules_to_save": ["proj_out"]}, variant={}, state="two are active", name="style")
@pytest.mark.thorough
def test_any_adapter_equals_peft_or_is_refused_by_name(options, variant, state, name):
    if variant:
        options = options | variant | {"target_modules": ["to_k", "net.2"]}
    if variant or options.get("init_lora_weights") == "gaussian":
        options = options | {"lora_bias": False}  # PEFT builds no other
    module = adapted(name, **options)

    def check(want, *args):
        try:
            got = loaded_output(*args)
        except ValueError as error:
            assert variant and re.search(BY_NAME, str(error)), error
        else:
            assert_same(got, want())

    with tempfile.TemporaryDirectory() as folder:
        module.save_pretrained(folder)
        check(lambda: output(module), peer(), folder)
    STATES[state](module)
    want = output(copy.deepcopy(module))  # a copy, since running a disabled layer unmerges it
    check(lambda: want, module)
    if state == "plain" or (options.get("bias", "none") == "none" and "init_lora_weights" not in variant):
        check(lambda: want, peer(), module)


@pytest.mark.parametrize(
    "settings_, live, saved",
    [
        (lambda: peft.LoHaConfig(target_modules=["to_k"]), "loha", "peft_type='LOHA'"),
        (lambda: peft.IA3Config(target_modules=["to_k"], feedforward_modules=[]), "ia3", "peft_type='IA3'"),
        (lambda: config(target_modules=[], target_parameters=["to_k.weight"]), "ParamWrapper", "target_parameters"),
    ],
)
def test_other_tuners_are_refused_by_name(tmp_path, settings_, live, saved):
    module = peft.get_peft_model(peer(), settings_())
    module.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=live):
        load_model(module, num_heads=2)
    with pytest.raises(ValueError, match=saved):
        load_model(peer(), tmp_path, num_heads=2)


def test_diffusers_save_calls_and_adapter_weights(tmp_path):
    module = peer()
    settings_ = config(use_rslora=True, alpha_pattern={"net.2": 3})
    module.add_adapter(settings_, "a")
    train(module).save_lora_adapter(tmp_path / "model", adapter_name="a")
    diffusers.loaders.WanLoraLoaderMixin.save_lora_weights(
        tmp_path / "pipeline",
        peft.get_peft_model_state_dict(module, adapter_name="a"),
        transformer_lora_adapter_metadata=settings_.to_dict(),
    )
    for source in ("model", "pipeline", "pipeline/pytorch_lora_weights.safetensors"):
        assert_same(loaded_output(peer(), tmp_path / source), output(module))

    module.add_adapter(config(r=2), "b")
    train(module).save_lora_adapter(tmp_path / "b", adapter_name="b")
    module.set_adapters(["a", "b"], [0.5, -1.5])
    assert_same(loaded_output(peer(), [(tmp_path / "model", 0.5), (tmp_path / "b", -1.5)]), output(module))
    assert_same(loaded_output(module), output(module))
    with pytest.raises(ValueError, match="holds the adapters a, b"):
        load_model(module.state_dict(), num_heads=2)


def test_lora_alpha_overrides_every_form(tmp_path):
    module = adapted("style")
    module.save_pretrained(tmp_path, safe_serialization=False)
    want = output(adapted(lora_alpha=2))
    for args in [(module,), (module.state_dict(),), (peer(), module), (peer(), tmp_path)]:
        assert_same(loaded_output(*args, lora_alpha=2), want)
    with pytest.raises(ValueError, match="neither its alpha nor whether it is merged"):
        loaded_output(module.state_dict())
    module.merge_adapter()
    assert_same(loaded_output(module.state_dict(), lora_alpha=0), output(module))
    assert_same(loaded_output(module, lora_alpha=2), want)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"r": 8}, "r=8, but its tensors have rank 4"),
        ({"lora_alpha": "12"}, "lora_alpha of .* must be a finite number"),
        ({"use_rslora": "false"}, "sets use_rslora='false'"),
        ({"alpha_pattern": {"(": 1}}, "must hold regular expressions"),
        ({"use_something_new": True}, "sets use_something_new=True"),
    ],
)
def test_a_bad_adapter_config_is_named(tmp_path, change, message):
    adapted().save_pretrained(tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        load_model(peer(), tmp_path / "adapter_model.safetensors", num_heads=2)


def change_by(model, lora, **options):
    before = checkpoint_of(model)
    after = checkpoint_of(load_model(before, lora, num_heads=3, **options))
    return {name: after[name] - x for name, x in before.items() if not torch.equal(after[name], x)}


KOHYA = "lora_unet_blocks_1_self_attn_k.lora_{}.weight", ("down", "up")
CONVERTED = f"diffusion_model.{LAYER}.lora_{{}}.weight", "AB"


@pytest.mark.parametrize(
    "spelling, header, alpha, scale",
    [
        (KOHYA, {}, None, 1),
        (KOHYA, {"ss_network_alpha": "12.0"}, None, 3),
        (KOHYA, {"ss_network_alpha": "12.0"}, 2, 0.5),
        (KOHYA, {"ss_network_alpha": "Dynamic"}, 2, 0.5),
        (KOHYA, {"ss_network_alpha": "None"}, None, 1),
        (KOHYA, {"ss_network_alpha": "Dynamic"}, None, "ss_network_alpha=Dynamic"),
        (KOHYA, {"ss_scale_weight_norms": "2", "guidance_scale": "5", "upscaler": "x", "scale": "1.0"}, None, 1),
        (("lora_unet_blocks_1.self_attn.k.lora_{}.weight", ("down", "up")), {}, 2, 0.5),
        (CONVERTED, {"alpha": "2", "rank": "4"}, None, 0.5),
        (CONVERTED, {"lora_alpha": "8", "network_alpha": "8.0"}, None, 2),
        (CONVERTED, {"alpha": "2", "lora_alpha": "8"}, None, "different scales"),
        (CONVERTED, {"lora_scale": "0.5"}, None, "lora_scale=0.5"),
        (CONVERTED, {"use_rslora": "True"}, None, "use_rslora=True"),
        (CONVERTED, {"config": '{"r": 4, "lora_alpha": 8}'}, None, "has config="),
        (CONVERTED, {"ss_network_alpha": "12"}, None, 3),
        (CONVERTED, {"ss_network_alpha": "12", "ss_network_module": "networks.lora_wan"}, None, 1),
    ],
)
@pytest.mark.quick
def test_a_scale_in_the_header_is_applied_or_refused(model, tmp_path, spelling, header, alpha, scale):
    name, factors = spelling
    down = torch.randn(4, 96)
    up = torch.randn(96, 4)
    tensors = {name.format(factors[0]): down, name.format(factors[1]): up}
    if alpha:
        tensors["lora_unet_blocks_1_self_attn_k.alpha"] = torch.tensor(alpha).bfloat16()
    save_file(tensors, tmp_path / "style.safetensors", header)
    if isinstance(scale, str):
        with pytest.raises(ValueError, match=f"{scale}.*give lora_alpha"):
            change_by(model, tmp_path)
        assert change_by(model, tmp_path, lora_alpha=4)
    else:
        torch.testing.assert_close(change_by(model, tmp_path), {f"{LAYER}.weight": scale * up @ down})


def test_the_lora_beside_a_generator_is_merged_once(model, tmp_path):
    weights, down, up = checkpoint_of(model), torch.randn(4, 96), torch.randn(96, 4)
    own = {f"base_model.model.{LAYER}.lora_A.weight": down, f"base_model.model.{LAYER}.lora_B.weight": up}
    torch.save({"generator": weights, "generator_lora": own, "critic_lora": own}, file := tmp_path / "both.pt")
    for source, lora, times in [
        (file, None, 1),
        (tmp_path, None, 1),
        (file, file, 1),
        (file, (file, 0), 0),
        (file, own, 2),
        (file, {"generator_lora": own, "lora_alpha": 12, "step": 7}, 3),
    ]:
        got = checkpoint_of(load_model(source, lora, num_heads=3))[f"{LAYER}.weight"]
        torch.testing.assert_close(got, weights[f"{LAYER}.weight"] + times * up @ down)
    for held, entry in [({"generator_ema": weights, "generator_lora": own}, "generator_ema"), ({"lora": own}, None)]:
        with pytest.raises(ValueError, match=r"also holds \w*lora, which may not belong"):
            load_model({"generator": weights, **held}, entry=entry, num_heads=3)


def test_differences_take_the_strength(model):
    targets = {
        "diffusion_model.blocks.0.diff_m": "blocks.0.modulation",
        "diffusion_model.blocks.1.modulation.diff": "blocks.1.modulation",
        "diffusion_model.head.diff_m": "head.modulation",
        "lora_unet_blocks_0_self_attn_norm_q.diff": "blocks.0.self_attn.norm_q.weight",
        "diffusion_model.patch_embedding.diff": "patch_embedding.weight",
        "diffusion_model.patch_embedding.diff_b": "patch_embedding.bias",
    }
    weights = checkpoint_of(model)
    lora = {name: torch.randn_like(weights[target]) for name, target in targets.items()}
    torch.testing.assert_close(change_by(model, [lora, (lora, 0.5)]), {targets[k]: 1.5 * x for k, x in lora.items()})
    with pytest.raises(ValueError, match="strength must be finite"):
        change_by(model, (lora, float("nan")))
    with pytest.raises(ValueError, match="is no LoRA of this model"):
        change_by(model, weights)
    with pytest.raises(ValueError, match="is a LoRA, not a model"):
        load_model(lora)
