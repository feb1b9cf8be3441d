"""What `specforce bench` and the FLOP model ask of a family. The defaults serve any transformer."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

PROMPT_ROWS = 63  # of a benchmark's prompt: with the collapsed padding, 64 text keys


class Terms(NamedTuple):
    """What one token costs, in multiply-adds, which for a linear layer are its weights."""

    block: int  # the linear layers of one block
    embedding: int = 0
    head: int = 0
    once: int = 0  # in each chunk, whatever its steps
    attentions: int = 1  # over the KV cache, in each block
    prefix_keys: int = 0  # which those also see
    text_keys: int = 0  # of cross-attention
    memory_pass: bool = False  # the whole history is encoded again for each chunk, in place of a clean pass


class Benchmark(NamedTuple):
    """shapes:  configs by name, for random weights
    frames:  a clip's least latent frames, by default
    plain_chunks:  from (model, prompt, frames, size, window, conditioning, wrap) to the latents that `stream` gives
                   with seed 0 and no verifier, in plain PyTorch. It calls its blocks through `wrap(function)`
    """

    shapes: Mapping[str, Any] = {}
    terms: Callable[[Any], Terms] = lambda config: Terms(block=12 * config.dim**2)
    frames: int = 21
    plain_chunks: Callable[..., Iterator[Tensor]] | None = None
