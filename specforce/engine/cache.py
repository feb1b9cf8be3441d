"""A video's keys and values. Keys are stored rotated and attention ignores their order, so nothing ever moves."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.int8_cache import Int8Store
from ..ops.int8_scales import INT8_MAX
from ..ops.kv_cache import rotate
from .attention import attend
from .segments import OPS, Segment, SinkRotation

Shape = tuple[int, int, int, int]  # B, S, H, D
Norm = tuple[Tensor | None, Tensor | None, float]  # the weights of q and of k, and epsilon


def _allocate(layers: int, shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate keys and values [2, layers, B, S, H, D], stored head by head so that attention reads contiguous runs."""
    B, S, H, D = shape
    like = torch.empty(0, dtype=dtype, device=device)
    return like.new_empty((2, layers, H, B, S, D)).permute(0, 1, 3, 4, 2, 5)


class AttentionCache(ABC):
    """The self-attention cache of a batch. The attention kernel's registry entry says which subclass it needs.

    It is made from its layers, a `Shape`, a dtype, a device and `sink_slots`. That is the size of the attention sink
    if its keys are to be rotated, as in a relative window, and else 0.
    """

    dtype: torch.dtype  # of the queries that it returns and takes, and of attention's result
    attentions = 1  # how many attentions each of the model's heads takes part in
    keys: list[Tensor]  # [B, S, H, D] for each layer
    _sink: Tensor  # [layers, B, sink_slots, H, D], a view of the keys
    _saved_sink: Tensor

    def begin_video(self, entry: int | None = None) -> None:  # noqa: B027
        """Clear whatever the last video has left that could reach the next, in one batch entry or in all."""

    @abstractmethod
    def write(self, layer: int, segment: Segment, qkv: Sequence[Tensor], norm: Norm, backend: str) -> Tensor:
        """Norm and rotate the segment's q and k [1, N, H, D], store k and v, and return q."""

    @abstractmethod
    def attend(self, layer: int, segment: Segment, q: Tensor, out: Tensor | None, backend: str) -> Tensor:
        """Attend from the q that `write` returned. Return packed rows [1, N, width], in `out` if that is given."""

    @abstractmethod
    def read(self, layer: int, slots: int) -> tuple[Tensor, Tensor]:
        """Return a layer's first `slots` keys and values, each [B, slots, H, D]."""

    def keys_at(self, layer: int, slots: Tensor) -> Tensor:
        """Return a layer's keys at each batch entry's `slots` [B, N], as float32 [B, N, H, D]."""
        return self.keys[layer][torch.arange(len(slots), device=slots.device)[:, None], slots].float()

    @abstractmethod
    def state(self, entry: int, slots: int) -> dict[str, Tensor]:
        """Return views of all that the cache holds for one batch entry, of which the first `slots` are in use."""

    def save_sink(self, entry: int) -> None:
        """Save a copy of one batch entry's sink keys, as they were written."""
        self._saved_sink[:, entry] = self._sink[:, entry]

    def restore_sink(self, entry: int) -> None:
        self._sink[:, entry] = self._saved_sink[:, entry]

    @abstractmethod
    def rotate_sink(self, layer: int, rotation: SinkRotation) -> None:
        """Set the sink's keys to the saved ones, rotated. Starting from a copy, rounding errors do not add up."""

    def saturation(self) -> Tensor | None:
        """Return the share of written numbers that did not fit their scale; None if the cache has no scales."""
        return None


class KVCache(AttentionCache):
    """A floating-point KV cache, with `keys` and `values` [B, S, H, D] for each layer."""

    def __init__(self, layers: int, shape: Shape, dtype: torch.dtype, device: torch.device, sink_slots: int) -> None:
        B, self.slots, H, D = shape
        self.dtype = dtype
        keys, values = _allocate(layers, shape, dtype, device)
        self.keys = list(keys)
        self.values = list(values)
        # The same memory as one long video, for rows that are packed: video b's slot s is b * S + s.
        self.packed_keys = [layer.view(1, B * self.slots, H, D) for layer in keys]
        self.packed_values = [layer.view(1, B * self.slots, H, D) for layer in values]
        self.all_keys = keys.view(layers, B * self.slots, H, D)  # the packed views, with all layers in one tensor
        self.all_values = values.view(layers, B * self.slots, H, D)
        self._state = {"keys": keys, "values": values}
        self._sink = keys[:, :, :sink_slots]
        self._saved_sink = keys.new_empty(self._sink.shape)

    def write(self, layer: int, segment: Segment, qkv: Sequence[Tensor], norm: Norm, backend: str) -> Tensor:
        copies = max(segment.attention.splits, 1)
        caches = self.packed_keys[layer], self.packed_values[layer]
        rotation = segment.slots, segment.cos, segment.sin
        return OPS.qk_rope_kv_write.default(*qkv, *caches, *rotation, *norm, None, copies, backend)

    def attend(self, layer: int, segment: Segment, q: Tensor, out: Tensor | None, backend: str) -> Tensor:
        return attend(segment, layer, q, self.keys[layer], self.values[layer], out)

    def read(self, layer: int, slots: int) -> tuple[Tensor, Tensor]:
        return self.keys[layer][:, :slots], self.values[layer][:, :slots]

    def state(self, entry: int, slots: int) -> dict[str, Tensor]:
        return {name: layers[:, entry, :slots] for name, layers in self._state.items()}

    def rotate_sink(self, layer: int, rotation: SinkRotation) -> None:
        self._sink[layer].copy_(rotated_sink(self._saved_sink[layer], self._sink[layer], rotation))


def rotated_sink(saved: Tensor, current: Tensor, rotation: SinkRotation) -> Tensor:
    """Return a layer's new sink keys, in float32."""
    turned = rotate(saved.float(), rotation.cos, rotation.sin)
    return turned if rotation.moves is None else torch.where(rotation.moves, turned, current)


class TextCache:
    """A prompt's keys and values for each layer, in buffers whose shape does not depend on the prompt.

    The model attends to the zero rows that pad a prompt. They all have one key and one value, so they are kept
    as a single last key whose logit is raised by the log of their count.
    """

    def __init__(self, layers: int, shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
        keys, values = _allocate(layers, shape, dtype, device)
        self.keys = list(keys)
        self.values = list(values)
        self.lengths = keys.new_zeros(shape[0], dtype=torch.int32)
        self.last_key_bias = keys.new_zeros(shape[0], dtype=torch.float32)

    def collapse(self, prompt: Tensor, entries: Tensor) -> Tensor:
        """Set lengths and biases for prompt [B, L, text_dim], and return the part of it whose keys are needed.

        entries:  each prompt's batch entry in the cache
        """
        capacity = self.keys[0].shape[1]
        padded = F.pad(prompt, (0, 0, 0, capacity - prompt.shape[1]))
        row_numbers = torch.arange(1, capacity + 1, device=prompt.device)
        words = ((padded != 0).any(2) * row_numbers).amax(1)
        lengths = (words + 1).clamp_max(capacity)
        self.lengths[entries] = lengths.int()
        self.last_key_bias[entries] = (capacity - words).clamp_min(1).log()
        return padded[:, : int(lengths.max())]

    def write(self, layer: int, k: Tensor, v: Tensor, entries: Tensor) -> None:
        self.keys[layer][entries, : k.shape[1]] = k
        self.values[layer][entries, : v.shape[1]] = v


class Int8Cache(Int8Store, AttentionCache):
    """An 8-bit KV cache for the engine. Its saved sink lies in the spare slots, so it is rescaled with the keys."""

    def __init__(self, layers: int, shape: Shape, dtype: torch.dtype, device: torch.device, sink_slots: int) -> None:
        super().__init__(layers, shape, dtype, device, spare_slots=sink_slots)
        self._sink = self.all_keys[:, :, :sink_slots]
        self._saved_sink = self.spare_keys

    def write(self, layer: int, segment: Segment, qkv: Sequence[Tensor], norm: Norm, backend: str) -> Tensor:
        return self.store(layer, qkv, (segment.slots, segment.cos, segment.sin), norm, backend)

    def attend(self, layer: int, segment: Segment, q: Tensor, out: Tensor | None, backend: str) -> Tensor:
        kv_len = segment.attention.kv_len
        assert isinstance(kv_len, Tensor)
        ranges, lists = segment.key_ranges(layer, q) if segment.key_ranges else (None, None)
        return self.attention(layer, q, kv_len, segment.counts, out, backend, ranges, lists)

    def keys_at(self, layer: int, slots: Tensor) -> Tensor:
        return super().keys_at(layer, slots) * self.key_scale[layer][:, None] + self.key_mean[layer][:, None]

    def rotate_sink(self, layer: int, rotation: SinkRotation) -> None:
        """Rotate the sink's int8 codes directly, which works as the rotated pairs are centred and share a scale."""
        turned = rotated_sink(self._saved_sink[layer], self._sink[layer], rotation).round()
        self._sink[layer].copy_(turned.clamp(-INT8_MAX, INT8_MAX))
