"""HY-WorldPlay's part of stand_ins.py: small random instances of its generator, encoders and VAE."""

from pathlib import Path

import transformers
from diffusers import AutoencoderKLHunyuanVideo15
from tokenizers import Tokenizer, models, pre_tokenizers

from specforce.models.families import random_model
from specforce.models.hy_worldplay.checkpoint import checkpoint_views
from specforce.models.hy_worldplay.config import WorldPlayConfig
from specforce.utils.files import write_tensors

WIDTHS = {"words_dim": 16, "glyph_dim": 8, "vision_dim": 12}
CHANNELS = 4
# The real template is 108 tokens before the prompt, and those are cut off.
TEMPLATE = "{{ 'x' * 108 }}{{ messages[1].content }}"


def write_worldplay(file: Path) -> None:
    sizes = {"dim": 128, "ffn_dim": 64, "num_heads": 1, "num_layers": 2, "glyph_hidden_dim": 8, "out_dim": CHANNELS}
    file.parent.mkdir(parents=True)
    with checkpoint_views(random_model(WorldPlayConfig(**sizes, **WIDTHS))) as views:
        write_tensors(file, {name: view.contiguous().clone() for name, view in views.items()})


def write_hunyuan_base(folder: Path) -> None:
    alphabet = ["<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    letters = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    letters.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    small = {"intermediate_size": 8, "num_attention_heads": 1}
    qwen = transformers.Qwen2_5_VLTextConfig(
        vocab_size=len(alphabet), hidden_size=WIDTHS["words_dim"], num_hidden_layers=3, num_key_value_heads=1,
        rope_scaling={"rope_type": "default", "mrope_section": [2, 3, 3]}, bos_token_id=0, eos_token_id=0, **small,
    )  # fmt: skip
    byt5 = transformers.T5Config(vocab_size=384, d_model=WIDTHS["glyph_dim"], d_kv=4, d_ff=8, num_layers=1, num_heads=1)
    siglip = transformers.SiglipVisionConfig(
        hidden_size=WIDTHS["vision_dim"], num_hidden_layers=1, image_size=32, patch_size=16, **small
    )
    parts = {
        "tokenizer": transformers.PreTrainedTokenizerFast(
            tokenizer_object=letters, pad_token="<pad>", chat_template=TEMPLATE
        ),
        "text_encoder": transformers.Qwen2_5_VLTextModel(qwen),
        "tokenizer_2": transformers.ByT5Tokenizer(),
        "text_encoder_2": transformers.T5EncoderModel(byt5),
        "feature_extractor": transformers.SiglipImageProcessor(size={"height": 32, "width": 32}),
        "image_encoder": transformers.SiglipVisionModel(siglip),
        "vae": AutoencoderKLHunyuanVideo15(
            latent_channels=CHANNELS, block_out_channels=(4, 4, 8, 8, 8), layers_per_block=1
        ),
    }
    for name, part in parts.items():
        part.save_pretrained(folder / name)
