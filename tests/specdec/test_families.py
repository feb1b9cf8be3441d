"""Every encoder-decoder of transformers, at a tiny size: SpecDec equals its greedy search, or refuses it by name."""

import re

import pytest
import torch
from knowing import Knowing
from support import DEVICE, thorough

from specforce import specdec
from specforce.specdec.decoding import DECODERS, FAMILIES

transformers = pytest.importorskip("transformers")
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES as LISTED  # noqa: E402

POSITIONS = 24
SIZES = {  # by the names of a config's settings
    r"(src_|tgt_)?vocab_size|decoder_vocab_size": 12,
    r"d_model|hidden_size|n_embd|cross_attention_hidden_size|d_ff|.*ffn_dim|intermediate_size": 32,
    r"d_kv|head_dim|query_pre_attn_scalar": 16,
    r"(num_)?(encoder_|decoder_|hidden_|encoder_hidden_|decoder_hidden_)?layers|n_layer|num_experts": 2,
    r"num_sparse_.*layers": 1,
    r".*heads|n_head": 2,
    r"max_.*position_embeddings|n_positions": POSITIONS,
    r"sliding_window|attention_window|block_size|local_radius|num_global_tokens": 4,
    r"pad_token_id": 0,
    r"eos_token_id": 1,
    r"bos_token_id|decoder_start_token_id": 2,
    r"forced_eos_token_id|layer_types": None,
}


def tiny_settings(config):
    """Return tiny settings for the config's class, and for the classes of its parts."""
    settings = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = type(value)(**tiny_settings(value))
        for pattern, size in SIZES.items():
            if re.fullmatch(pattern, name):
                settings[name] = size
    return settings


def tiny_config(family, **more):
    kind = transformers.CONFIG_MAPPING[family]
    return kind(**tiny_settings(kind()) | more)


def tiny_target(family):
    if family in DECODERS:
        parts = tiny_config("bert"), tiny_config(family)
        config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*parts)
    else:
        config = tiny_config(family)
    target = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    target.generation_config = transformers.GenerationConfig(decoder_start_token_id=2, pad_token_id=0)
    with torch.no_grad():  # so that the output varies, and depends on positions
        for name, weight in target.named_parameters():
            if weight.ndim == 2:
                weight.normal_(std=1 if "position" in name or "relative" in name else 0.4)
    return target.to(DEVICE)


def sources():
    return (torch.randint(3, 12, (6, 7)) * (torch.arange(7) < torch.randint(2, 8, (6, 1)))).to(DEVICE)


@pytest.mark.parametrize("family", [thorough(x, unless=x in ("t5gemma", "m2m_100")) for x in (*FAMILIES, *DECODERS)])
def test_it_equals_greedy_search(family):
    """Decode past the sliding windows, to the end of the position tables, and through padding tokens in the output."""
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    target, ids = tiny_target(family), sources()
    target.generation_config.update(no_repeat_ngram_size=2, sequence_bias=[[[0], 2.0]])
    length = POSITIONS - (family == "roberta")
    greedy = transformers.GenerationMixin.generate(target, ids, attention_mask=ids > 0, max_new_tokens=length)
    assert (greedy[:, :-1] == 0).any()
    for drafter in (Knowing(greedy, 5, 0.2), specdec.CopyDrafter()):
        assert torch.equal(specdec.generate(target, drafter, ids, ids > 0, max_new_tokens=length).sequences, greedy)


@pytest.mark.parametrize("family", sorted(set(LISTED) - {*FAMILIES, "encoder-decoder"}))
def test_the_others_are_refused_by_name(family):
    target = torch.nn.Module()
    target.config = transformers.PreTrainedConfig(is_encoder_decoder=True)
    target.config.model_type = family
    with pytest.raises(ValueError, match=f"not known to equal greedy search on {family}"):
        specdec.generate(target, specdec.CopyDrafter(), sources())


def test_memory_and_positions_follow_the_output_and_not_the_limit():
    target, ids = tiny_target("bart"), sources()
    target.generation_config.update(eos_token_id=1, min_new_tokens=POSITIONS - 2, sequence_bias=[[[1], 99.0]])
    greedy = target.generate(ids, attention_mask=ids > 0, max_new_tokens=10**12)
    assert torch.equal(specdec.generate(target, Knowing(greedy, 9, 0), ids, max_new_tokens=10**12).sequences, greedy)


def test_under_peft():
    peft, ids = pytest.importorskip("peft"), sources()
    lora = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    target = peft.get_peft_model(tiny_target("bart"), lora).eval()
    greedy = target.generate(input_ids=ids, attention_mask=ids > 0, max_new_tokens=9)
    assert torch.equal(specdec.generate(target, Knowing(greedy, 4, 0.2), ids, max_new_tokens=9).sequences, greedy)
    for kind in (peft.PromptTuningConfig, peft.PrefixTuningConfig):
        target = peft.get_peft_model(tiny_target("bart"), kind(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=2)).eval()
        with pytest.raises(ValueError, match=r"under PEFT's (PROMPT|PREFIX)_TUNING"):
            specdec.generate(target, specdec.CopyDrafter(), ids)
