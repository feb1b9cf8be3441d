"""Random stand-ins for every published network, in the layout of Hugging Face's cache. They make only noise.

python examples/stand_ins.py hub
HF_HUB_CACHE=hub HF_HUB_OFFLINE=1 specforce generate --model longlive "a prompt" --size 64x96 -o out.mp4
"""

import json
import string
import sys
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan
from stand_ins_worldplay import write_hunyuan_base, write_worldplay
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

from specforce.models import family_of
from specforce.models.families import PRESETS, random_model
from specforce.models.wan.family import BASE, TEXT_ENCODER, TINY_DECODER
from specforce.models.wan.network import WanConfig
from specforce.models.wan.tiny_decoder import random_weights
from specforce.utils.files import write_tensors

TEXT_DIM = 32
COMMIT = "0" * 40


def snapshot(cache: Path, repo: str) -> Path:
    folder = cache / f"models--{repo.replace('/', '--')}"
    (folder / "snapshots" / COMMIT).mkdir(parents=True, exist_ok=True)
    (folder / "refs").mkdir(exist_ok=True)
    (folder / "refs" / "main").write_text(COMMIT)
    return folder / "snapshots" / COMMIT


def wan_text_weights(model: UMT5EncoderModel) -> dict[str, torch.Tensor]:
    """Return the text encoder's weights under the names of Wan's T5Encoder."""
    weights = {"token_embedding.weight": model.shared.weight, "norm.weight": model.encoder.final_layer_norm.weight}
    for i, block in enumerate(model.encoder.block):
        attention, ffn = block.layer
        parts = {f"attn.{name}": getattr(attention.SelfAttention, name) for name in "qkvo"} | {
            "pos_embedding.embedding": attention.SelfAttention.relative_attention_bias,
            "norm1": attention.layer_norm,
            "norm2": ffn.layer_norm,
            "ffn.gate.0": ffn.DenseReluDense.wi_0,
            "ffn.fc1": ffn.DenseReluDense.wi_1,
            "ffn.fc2": ffn.DenseReluDense.wo,
        }
        weights |= {f"blocks.{i}.{name}.weight": part.weight for name, part in parts.items()}
    return weights


def write_base(folder: Path, text_encoder_file: Path) -> None:
    tokenizer = Tokenizer(
        models.Unigram([(x, 0.0) for x in ("<pad>", "</s>", "<unk>", "\u2581", *string.ascii_letters)], 2)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder / "tokenizer")
    config = UMT5Config(vocab_size=64, d_model=TEXT_DIM, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    encoder = UMT5EncoderModel(config)
    encoder.save_pretrained(folder / "text_encoder")
    published = json.loads((file := folder / "text_encoder" / "config.json").read_text())
    file.write_text(json.dumps(published | {"tie_word_embeddings": False}))  # its files have the embedding once anyway
    torch.save(wan_text_weights(encoder), text_encoder_file)
    AutoencoderKLWan(base_dim=4, num_res_blocks=1).save_pretrained(folder / "vae")


def write_stand_ins(cache: Path) -> None:
    if cache.exists() and any(cache.iterdir()):
        raise SystemExit(f"{cache} must be new or empty, so that no real model is shadowed")
    torch.manual_seed(0)
    write_base(snapshot(cache, BASE), snapshot(cache, TEXT_ENCODER[0]) / TEXT_ENCODER[1])
    repo, file = TINY_DECODER
    write_tensors(snapshot(cache, repo) / file, {name: x.half() for name, x in random_weights().items()})
    write_hunyuan_base(snapshot(cache, PRESETS["hy-worldplay"].base))
    write_worldplay(snapshot(cache, PRESETS["hy-worldplay"].repo) / PRESETS["hy-worldplay"].file)
    for preset in {(p.repo, p.file): p for p in PRESETS.values() if p.repo and p.base == BASE}.values():
        folder = snapshot(cache, preset.repo)
        world = {} if preset.file else {"in_dim": 36, "camera": True}
        model = random_model(WanConfig(dim=128, ffn_dim=64, num_heads=1, num_layers=2, text_dim=TEXT_DIM, **world))
        family = family_of(model)
        with family.checkpoint_views(model) as views:
            weights = {name: x.reshape(family.stored_shape(name, x)).clone() for name, x in views.items()}
        if not preset.file:
            write_tensors(folder / "model.safetensors", weights)
            continue
        (folder / preset.file).parent.mkdir()
        torch.save({preset.entry: {f"model.{name}": x for name, x in weights.items()}}, folder / preset.file)
        if preset.lora:
            parts = {"lora_A": torch.randn(4, 128) / 8, "lora_B": torch.randn(128, 4) / 8}
            lora = {f"base_model.model.blocks.0.self_attn.v.{name}.weight": x for name, x in parts.items()}
            torch.save({"generator_lora": lora}, folder / preset.lora)


if __name__ == "__main__":
    write_stand_ins(Path(sys.argv[1]))
