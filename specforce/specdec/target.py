"""The target's passes, and the cache that they share."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from .. import ops

# Those on which a pass over several tokens is tested to equal a pass for each. It does not where experts have a
# capacity (Switch, NLLB-MoE), or where a cached decoder reads one token (FSMT, ProphetNet).
FAMILIES = """bart bigbird_pegasus blenderbot blenderbot-small led longt5 m2m_100 marian mbart mt5 mvp pegasus pegasus_x
plbart seamless_m4t seamless_m4t_v2 t5 t5gemma t5gemma2 umt5""".split()  # noqa: SIM905
DECODERS = ("bert", "gpt2", "roberta")  # of an EncoderDecoderModel


def check_target(target: Any) -> None:
    config = getattr(target, "config", None)
    if config is None or not getattr(config, "is_encoder_decoder", False):
        raise TypeError(f"target must be an encoder-decoder from transformers; got {type(target).__name__}")
    is_composed = config.model_type == "encoder-decoder"
    family, known = (config.decoder.model_type, DECODERS) if is_composed else (config.model_type, FAMILIES)
    if family not in known:
        raise ValueError(f"SpecDec is not known to equal greedy search on {family}; it takes {', '.join(known)}")
    for adapter in getattr(target, "peft_config", {}).values():
        if adapter.is_prompt_learning:
            raise ValueError(f"SpecDec cannot run a target under PEFT's {adapter.peft_type.value}, which adds tokens")
    if target.training:
        raise ValueError("target is in training mode, where dropout makes every pass differ: call target.eval()")


class CachedTarget:
    """The cache has one length, the shortest row's. Longer rows run their last tokens again, where they stand."""

    def __init__(self, model: Any, input_ids: Tensor, mask: Tensor, pad: int) -> None:
        from transformers import DynamicCache, EncoderDecoderCache

        self.model = model
        self.mask = mask
        self.pad = pad
        self.encoded = model.get_encoder()(input_ids=input_ids, attention_mask=mask, return_dict=True)
        self.cache = EncoderDecoderCache(DynamicCache(), DynamicCache())  # a sliding window's could not be cropped
        arguments = inspect.signature(getattr(model, "get_base_model", lambda: model)().forward).parameters
        self._cache_name = "cache" if "cache" in arguments else "past_key_values"  # by release
        self.cached = 0  # tokens of each row
        config = getattr(model.config, "decoder", model.config)
        sizes = (getattr(config, f"max_{side}position_embeddings", None) for side in ("decoder_", ""))
        self.positions = next(filter(None, sizes), sys.maxsize)  # past its table, a draft would fail by itself
        if config.model_type == "roberta":  # it counts from its padding token
            self.positions -= config.pad_token_id + 1

    @property
    def states(self) -> Tensor:
        return self.encoded.last_hidden_state

    def logits(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """The logits [b, n, V] for `positions` [b, n] of the unfinished rows, whose tokens so far are [b, T]."""
        ids = tokens[:, self.cached :]
        # Within a pass, some families give a padding token no position. Greedy search runs it alone, where it has one.
        columns = torch.arange(self.cached, tokens.shape[1], device=ids.device)
        ends = ((ids == self.pad) & (columns < positions[:, -1:] - 1)).any(0).nonzero()[:, 0] + 1
        given = {"encoder_outputs": self.encoded, "attention_mask": self.mask, self._cache_name: self.cache}
        parts = [
            self.model(decoder_input_ids=part, **given, use_cache=True, return_dict=True).logits
            for part in ids.tensor_split(ends.tolist(), 1)
        ]
        logits = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        if ids.shape != positions.shape:
            logits = ops.gather_rows(logits, positions - 1 - self.cached)
        self.cached = tokens.shape[1]
        return logits

    def keep(self, rows: Tensor, length: int) -> None:
        """Forget all but these of the last pass's rows, and all but their first `length` tokens."""
        if self.cached > length:
            self.cache.crop(length - self.cached)
            self.cached = length
        if len(rows) < len(self.mask):
            self.cache.batch_select_indices(rows)
            self.encoded.last_hidden_state = self.states[rows]
            self.mask = self.mask[rows]
