"""What a target's `generation_config` asks of greedy search: its special tokens, and its logits processors."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

# They need more than the logits and the tokens so far. Each has the value that turns it off.
REFUSED = {"guidance_scale": 1, "watermarking_config": None, "stop_strings": None, "max_time": None}


def special_tokens(config: Any) -> tuple[int, list[int], int]:
    """The start token, the end tokens and the padding."""
    start = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
    if not isinstance(start, int):
        raise ValueError(f"the target's generation_config needs one decoder_start_token_id; got {start}")
    ends = [config.eos_token_id] if isinstance(config.eos_token_id, int) else list(config.eos_token_id or ())
    pad = next(token for token in (config.pad_token_id, *ends, start) if token is not None)
    return start, ends, pad


class LogitsProcessors:
    """Those of transformers' greedy search, applied at every position of a pass.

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
        """Logits [b, n, V], of which [i, j] follows the first `lengths[i] + j` of row i's tokens [b, T]."""
        if not self._processors:
            return logits
        logits = logits.to(torch.float32, copy=True)
        for length in lengths.unique().tolist():
            group = (lengths == length).nonzero()[:, 0]
            processors = self._for_rows(rows[group].tolist())
            for position in range(logits.shape[1]):
                logits[group, position] = processors(tokens[group, : length + position], logits[group, position])
        return logits

    def _for_rows(self, rows: list[int]) -> Any:
        """Some processors hold their rows' sources."""
        if rows != self._rows:
            self._rows = rows
            self._processors = self._make(self.input_ids[rows])
        return self._processors
