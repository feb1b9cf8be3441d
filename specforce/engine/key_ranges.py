"""Turns the context policies' mask of frames into the ranges of slots, and lists of blocks, that attention reads."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.attention.operators import list_key_blocks
from ..ops.attention.registry import KERNELS
from .attention import by_video
from .context import ContextPolicy, View, part_bounds, reads
from .layout import Layout
from .segments import Segment

MOST_RANGES = 4  # for whole frames: the sink's first, and a span that wraps round the ring


class KeyRanges:
    """Each head's KV ranges for one segment of one pass. They are worked out for all layers at once.

    choices:  the workspace's buffers for what policies choose once a chunk. A segment that `chooses` fills them
    """

    def __init__(self, segment: Segment, view: View, layout: Layout, choices: dict[ContextPolicy, Tensor]) -> None:
        self.segment = segment
        self.view = view
        self.layout = layout
        self.policies = layout.policies(segment.clean)
        self.choices = choices
        self._chosen = {} if segment.chooses else dict(choices)  # the choices that are this chunk's
        self._ranges: Tensor | None = None
        self._block_lists: Tensor | None = None

    def __call__(self, layer: int, q: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return a layer's ranges, int32 [B, heads or 1, R, 2], and their lists of blocks if the kernel reads those."""
        view = self.view._replace(layer=layer, q=q)
        choosing = [policy for policy in self.policies if self.segment.chooses and policy.choosing_layer == layer]
        for policy in choosing:
            self._choose(policy, view)
        if self._ranges is None or choosing or any(policy.looks_at(layer) for policy in self.policies):
            self._ranges = _as_ranges(reads(self.policies, view, self._chosen), self.layout.frame_tokens)
            self._block_lists = self._list_blocks(self._ranges, q)
        entry = layer % len(self._ranges)  # a mask that is the same in all layers has one
        return self._ranges[entry], None if self._block_lists is None else self._block_lists[entry]

    def _choose(self, policy: ContextPolicy, view: View) -> None:
        """Store the choices of this segment's videos. Other videos keep theirs, which a clean pass may still need."""
        takes_part = (view.ages != 0).any(1)[:, None, None]
        stored = self.choices[policy]
        self._chosen[policy] = stored.copy_(torch.where(takes_part, policy.choose(view), stored))

    def _list_blocks(self, ranges: Tensor, q: Tensor) -> Tensor | None:
        plan = self.segment.attention
        chosen = self.layout.kernels.attention
        kernel = chosen if chosen.name == plan.kernel else KERNELS[plan.kernel]
        if kernel.tiles is None:
            return None
        assert isinstance(plan.kv_len, Tensor)
        k = self.view.cache.keys[0]
        counts = self.segment.counts
        return list_key_blocks(kernel, q.view(by_video(k, counts)), k, plan.kv_len, counts, ranges)


def _as_ranges(mask: Tensor, frame_tokens: int) -> Tensor:
    """Turn bool [layers, B, heads, frames, parts] into int32 [layers, B, heads, R, 2]. Neighbours make one range."""
    frames, parts = mask.shape[3:]
    count = MOST_RANGES + (parts + 2 if parts > 1 else 0)
    padded = F.pad(mask.flatten(3), (1, 1))
    is_edge = padded[..., 1:] != padded[..., :-1]
    places = torch.where(is_edge, is_edge.cumsum(3) - 1, 2 * count)
    bounds = part_bounds(frame_tokens, parts, frames, mask.device).expand_as(places)
    table = bounds.new_zeros((*mask.shape[:3], 2 * count + 1)).scatter_(3, places, bounds)
    return table[..., :-1].unflatten(3, (count, 2)).contiguous()
