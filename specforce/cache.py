"""A video's keys and values. Keys are stored rotated and attention ignores their order, so nothing ever moves."""

import torch
from torch import Tensor

from .ops.rope import rotate


def _allocate(layers: int, shape: tuple[int, int, int, int], like: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Each layer's keys and values [B, S, H, D], stored head by head so that attention reads long dense runs."""
    B, S, H, D = shape
    keys, values = like.new_empty((2, layers, H, B, S, D)).permute(0, 1, 3, 4, 2, 5)
    return list(keys), list(values)


class RingCache:
    """The self-attention cache of a batch: for each layer, `keys` and `values` [B, S, H, D]."""

    def __init__(self, layers: int, shape: tuple[int, int, int, int], like: Tensor) -> None:
        B, self.slots, H, D = shape
        self.keys, self.values = _allocate(layers, shape, like)
        # The same memory as one long video, for rows that are packed: video b's slot s is b * S + s.
        self.packed_keys = [keys.view(1, B * self.slots, H, D) for keys in self.keys]
        self.packed_values = [values.view(1, B * self.slots, H, D) for values in self.values]
        self._sinks: dict[int, Tensor] = {}

    def turn_sink(self, layer: int, slots: int, cos: Tensor, sin: Tensor) -> None:
        """Set the sink's keys to those that were written, turned. Starting from a copy, rounding does not add up."""
        sink = self.keys[layer][:, :slots]
        if layer not in self._sinks:
            self._sinks[layer] = sink.clone(memory_format=torch.contiguous_format)
        sink.copy_(rotate(self._sinks[layer].float(), cos, sin))

    def forget_sink(self) -> None:
        """Call before the sink is written anew."""
        self._sinks.clear()


class TextCache:
    """A prompt's keys and values for each layer, in buffers whose shape does not depend on the prompt.

    The model attends to the zero rows that pad a prompt. They all have one key and one value, so they are kept
    as a single last key whose logit is raised by the log of their count.
    """

    def __init__(self, layers: int, shape: tuple[int, int, int, int], like: Tensor) -> None:
        self.keys, self.values = _allocate(layers, shape, like)
        self.lengths = like.new_zeros(shape[0], dtype=torch.int32)
        self.last_key_bias = like.new_zeros(shape[0], dtype=torch.float32)

    def collapse(self, prompt: Tensor) -> Tensor:
        """Set lengths and biases for prompt [B, L, text_dim], and return the rows whose keys are needed."""
        capacity = self.keys[0].shape[1]
        padded = torch.nn.functional.pad(prompt, (0, 0, 0, capacity - prompt.shape[1]))
        words = ((padded != 0).any(2) * torch.arange(1, capacity + 1, device=prompt.device)).amax(1)
        self.lengths.copy_((words + 1).clamp_max(capacity))
        self.last_key_bias.copy_((capacity - words).clamp_min(1).log())
        return padded[:, : int(self.lengths.max())]


class Buffers:
    """All the memory that a pass uses beyond the weights and its own short-lived tensors."""

    def __init__(self, cache: RingCache, text: TextCache) -> None:
        self.cache, self.text, self._scratch = cache, text, cache.keys[0].new_empty(0)

    def scratch(self, rows: int, width: int) -> Tensor:
        """A dense [rows, width], valid until the next call.

        A card's allocator keeps freed memory. A CPU's hands large blocks back to the system, and faulting them in
        again in every layer can cost a fifth of a pass.
        """
        if not self._scratch.is_cpu:
            return self._scratch.new_empty((rows, width))
        if len(self._scratch) < rows * width:
            self._scratch = self._scratch.new_empty(rows * width)
        return self._scratch[: rows * width].view(rows, width)
