"""The rounds of drafting and verifying: the target's passes, and what its `generation_config` asks of greedy search."""

import copy
import inspect
import sys
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..ops.checks import INDICES, check_dtype, check_int, check_same, check_shape
from .copying import CopyDrafter
from .drafter import Source
from .verifying import AdaptiveDrafts, WholeDrafts

# These settings need more than the logits and the tokens so far. Each maps to the value that turns it off.
REFUSED = {"guidance_scale": 1, "watermarking_config": None, "stop_strings": None, "max_time": None}
# The families on which a pass over several tokens is tested to equal a pass for each. The two differ where experts have
# a capacity (Switch, NLLB-MoE), or where a cached decoder reads one token (FSMT, ProphetNet).
FAMILIES = """bart bigbird_pegasus blenderbot blenderbot-small led longt5 m2m_100 marian mbart mt5 mvp pegasus pegasus_x
plbart seamless_m4t seamless_m4t_v2 t5 t5gemma t5gemma2 umt5""".split()  # noqa: SIM905
DECODERS = ("bert", "gpt2", "roberta")  # of an EncoderDecoderModel


def special_tokens(config: Any) -> tuple[int, list[int], int]:
    """Return the start token, the end tokens and the padding token."""
    start = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
    if not isinstance(start, int):
        raise ValueError(f"the target's generation_config needs one decoder_start_token_id; got {start}")
    ends = [config.eos_token_id] if isinstance(config.eos_token_id, int) else list(config.eos_token_id or ())
    pad = next(token for token in (config.pad_token_id, *ends, start) if token is not None)
    return start, ends, pad


class LogitsProcessors:
    """The logits processors of transformers' greedy search, applied at every position of a pass.

    limit:  the most tokens of an output, its start token included
    """

    def __init__(self, target: Any, input_ids: Tensor, limit: int) -> None:
        config = copy.deepcopy(target.generation_config)
        if refused := [name for name, off in REFUSED.items() if getattr(config, name, None) not in (None, off)]:
            raise ValueError(f"SpecDec cannot apply {', '.join(refused)}: set it to None in the generation_config")
        config.do_sample = False
        config.max_length = limit
        if config.min_new_tokens is not None:  # it outranks min_length
            config.min_length = 1 + config.min_new_tokens
        target._prepare_special_tokens(config, True, input_ids.device)
        self._make = partial(target._get_logits_processor, config, 1, device=input_ids.device)
        self.input_ids = input_ids
        self._rows = list(range(len(input_ids)))
        self._processors = self._make(input_ids)

    def __call__(self, logits: Tensor, rows: Tensor, tokens: Tensor, lengths: Tensor) -> Tensor:
        """Process logits [b, n, V], where [i, j] follows the first `lengths[i] + j` of sequence i's tokens [b, T]."""
        if not self._processors:
            return logits
        logits = logits.to(torch.float32, copy=True)
        for length in lengths.unique().tolist():
            group = (lengths == length).nonzero()[:, 0]
            if (own := rows[group].tolist()) != self._rows:  # some processors hold their sequences' sources
                self._rows = own
                self._processors = self._make(self.input_ids[own])
            for position in range(logits.shape[1]):
                logits[group, position] = self._processors(tokens[group, : length + position], logits[group, position])
        return logits


class CachedTarget:
    """The target model with its KV cache.

    The cache has one length, the shortest sequence's. Longer sequences run their last tokens again, at their positions.
    """

    def __init__(self, model: Any, input_ids: Tensor, mask: Tensor, pad: int) -> None:
        from transformers import DynamicCache, EncoderDecoderCache

        self.model = model
        self.mask = mask
        self.pad = pad
        self.encoded = model.get_encoder()(input_ids=input_ids, attention_mask=mask, return_dict=True)
        self.cache = EncoderDecoderCache(DynamicCache(), DynamicCache())  # a sliding window's could not be cropped
        arguments = inspect.signature(getattr(model, "get_base_model", lambda: model)().forward).parameters
        self._cache_name = "cache" if "cache" in arguments else "past_key_values"  # depends on the transformers release
        self.cached = 0  # the tokens of each sequence that the cache holds
        config = getattr(model.config, "decoder", model.config)
        sizes = (getattr(config, f"max_{side}position_embeddings", None) for side in ("decoder_", ""))
        self.positions = next(filter(None, sizes), sys.maxsize)  # past its table, a draft would fail by itself
        if config.model_type == "roberta":  # it counts from its padding token
            self.positions -= config.pad_token_id + 1

    def logits(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Return the logits [b, n, V] for `positions` [b, n] of the unfinished sequences, whose tokens are [b, T]."""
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
        """Keep only these of the last pass's sequences in the cache, and only their first `length` tokens."""
        if self.cached > length:
            self.cache.crop(length - self.cached)
            self.cached = length
        if len(rows) < len(self.mask):
            self.cache.batch_select_indices(rows)
            self.encoded.last_hidden_state = self.encoded.last_hidden_state[rows]
            self.mask = self.mask[rows]


class Decoded(NamedTuple):
    """The outputs of `generate`, and how many passes of the target each one took."""

    sequences: Tensor  # [B, 1 + longest], as transformers gives them: the start token first, padding after the end
    lengths: Tensor  # [B], each one's new tokens, its end token included
    rounds: Tensor  # [B], the target's passes that each took part in

    @property
    def tokens_per_round(self) -> float:
        """The mean number of new tokens that one pass of the target gave a sequence."""
        return int(self.lengths.sum()) / int(self.rounds.sum())


@torch.no_grad()
def generate(
    target: Any,
    drafter: Any,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    max_new_tokens: int = 128,
    beta: int = 1,
    tau: float = 1.0,
    backend: str = "auto",
    adaptive: bool | None = None,
) -> Decoded:
    """Decode a batch. The result is the target's greedy output, whatever the drafter, unless `beta` relaxes that.

    drafter:   a `CopyDrafter`, a `Drafter`, or any object whose `start(source)` returns a function. That takes the
               unfinished sequences' batch indices [b], their tokens so far [b, T] (padded on the right) and their
               lengths [b]. It returns their drafts [b, k], in which -1 is no token
    beta:      above 1, also keep a drafted token that is among the best `beta` and at most `tau` below the best
    adaptive:  verify only as much of each draft as is likely to save time. By default, only with a `CopyDrafter`
    """
    _check_inputs(target, drafter, input_ids, attention_mask)
    start, ends, pad = special_tokens(target.generation_config)
    limit = 1 + check_int("max_new_tokens", max_new_tokens, 1)
    process = LogitsProcessors(target, input_ids, limit)
    if adaptive is None:
        adaptive = isinstance(drafter, CopyDrafter)
    drafts = (AdaptiveDrafts if adaptive else WholeDrafts)(check_int("beta", beta, 1), tau, backend)

    mask = (input_ids != pad) | (pad in ends) if attention_mask is None else attention_mask.bool()
    cached_target = CachedTarget(target, input_ids, mask, pad)
    propose = drafter.start(Source(input_ids, mask, cached_target.encoded.last_hidden_state))

    rows = torch.arange(len(input_ids), device=input_ids.device)  # the batch indices of the unfinished sequences
    tokens = rows.new_full((len(rows), 1), start)
    lengths = torch.ones_like(rows)
    rounds = torch.zeros_like(rows)
    end_tokens = rows.new_tensor(ends)
    while len(rows):
        row_lengths = lengths[rows]
        longest = int(row_lengths.max())
        proposal = propose(rows, tokens[rows, :longest], row_lengths).long()
        k = drafts.draft_length(proposal, room=max(0, min(limit - 1, cached_target.positions) - longest))
        tokens = F.pad(tokens, (0, max(0, longest + k + 1 - tokens.shape[1])), value=pad)

        positions = row_lengths[:, None] + torch.arange(k + 1, device=rows.device)
        with_draft = tokens[rows, : longest + k].scatter(1, positions[:, :-1], proposal[:, :k].clamp_min(0))
        logits = process(cached_target.logits(with_draft, positions), rows, with_draft, row_lengths)
        new, kept = drafts.verify(logits, proposal)

        ending = torch.isin(new, end_tokens)
        is_verified = positions <= (row_lengths + kept)[:, None]
        not_past_end = ending.cumsum(1) == ending.long()  # the first end token is kept
        added = is_verified & not_past_end
        tokens[rows[:, None], positions] = new.where(added, pad)
        lengths[rows] += added.sum(1)
        rounds[rows] += 1

        unfinished = (~(ending & added).any(1) & (lengths[rows] < limit)).nonzero()[:, 0]
        rows = rows[unfinished]
        if len(rows):
            cached_target.keep(unfinished, int(lengths[rows].min()) - 1)
    return Decoded(tokens[:, : int(lengths.max())], lengths - 1, rounds)


def _check_inputs(target: Any, drafter: Any, input_ids: Tensor, attention_mask: Tensor | None) -> None:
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
    if isinstance(drafter, type) or not hasattr(drafter, "start"):
        raise TypeError(f"drafter must be an instance with a start method, such as CopyDrafter(); got {drafter!r}")
    check_shape({}, "B L", input_ids=input_ids, attention_mask=attention_mask)
    check_dtype(INDICES, input_ids=input_ids)
    check_same("device", target=next(target.parameters()), input_ids=input_ids, attention_mask=attention_mask)
    if not input_ids.numel():
        raise ValueError(f"input_ids must hold tokens; got {list(input_ids.shape)}")
