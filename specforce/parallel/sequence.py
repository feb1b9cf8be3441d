"""One stream on several ranks: each computes its share of a pass's rows, and attends with its share of the heads."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..cache import Buffers
from ..models.config import WanConfig
from ..models.segments import OPS, Pass, Segment
from ..models.wan import Wan
from ..request import Request
from ..video import Video
from ..workspace import Workspace
from .exchange import all_rows, all_values, deal, heads_to_rows, rows_to_heads


class SharedPass(Pass):
    """Its `segments` hold this rank's rows, and `whole` everyone's."""

    def __init__(self, config: WanConfig, whole: list[Segment], buffers: Buffers, backend: str, group: Any) -> None:
        self.whole, self.group, self.shares = whole, group, deal([segment.rows for segment in whole], group.size())
        rank, batch = group.rank(), len(buffers.text.lengths)
        self.spans = [slice(sum(share[:rank]), sum(share[: rank + 1])) for share in self.shares]
        super().__init__(
            config, [_part(*pair, batch) for pair in zip(whole, self.spans, strict=True)], buffers, backend
        )

    def own_rows(self, tokens: Tensor) -> Tensor:
        parts = tokens.split([segment.rows for segment in self.whole], 1)
        return torch.cat([part[:, span] for part, span in zip(parts, self.spans, strict=True)], 1)

    def attend(self, layer: int, qkv: Tensor, q_weight: Tensor, k_weight: Tensor) -> Tensor:
        config, outputs = self.config, [qkv[:, :0, : self.config.dim]]
        q, k, v = qkv.chunk(3, 2)
        # The norms span all heads, so they come before the exchange.
        q, k = (OPS.rms_norm.default(x, w, config.eps, self.backend) for x, w in ((q, q_weight), (k, k_weight)))
        own = torch.stack([q[0], k[0], v[0]], 1).unflatten(2, (config.num_heads, config.head_dim))
        parts = own.split([segment.rows for segment in self.segments])
        for segment, share, rows in zip(self.whole, self.shares, parts, strict=True):
            q, k, v = rows_to_heads(rows, share, self.group)[None].unbind(2)
            if (attended := self.attend_segment(layer, segment, q, k, v, None, None)) is not None:
                outputs.append(heads_to_rows(attended[0], share, self.group)[None])
        return torch.cat(outputs, 1)


def _part(segment: Segment, span: slice, batch: int) -> Segment:
    """Some rows of a segment, as much as the work outside self-attention needs."""
    counts, camera = segment.counts, segment.camera
    if batch > 1:
        counts = segment.slots.new_full((batch,), segment.rows // batch) if counts is None else counts
        ends = counts.cumsum(0)
        counts = (ends.clamp(span.start, span.stop) - (ends - counts).clamp(span.start, span.stop)).int()
    own_camera = None if camera is None else lambda layer: camera(layer)[:, span]
    return replace(segment, slots=segment.slots[:, span], counts=counts, camera=own_camera)


class SharedVideo(Video):
    """Every rank holds the whole sampler's state, and gets every row's result."""

    def __init__(self, request: Request, model: Wan, workspace: Workspace, **options: Any) -> None:
        super().__init__(model, workspace, **options)
        self.group = request.group
        first, *others = all_values(request.summary(), self.group, model.device)
        for rank, other in enumerate(others, 1):
            if differing := [name for name in first if other[name] != first[name]]:
                raise ValueError(f"all ranks must ask for the same video; ranks 0 and {rank} differ in {differing[0]}")

    def agree(self, decision: Tensor) -> Tensor:
        """The first rank's. Another card may round a score to the other side of the threshold."""
        decision = decision.clone(memory_format=torch.contiguous_format)
        dist.broadcast(decision, group=self.group, group_src=0)
        return decision

    def forward(self, tokens: Tensor, modulation: Tensor, segments: list[Segment]) -> tuple[Tensor, Tensor]:
        run = SharedPass(self.model.config, segments, self.workspace, self.backend, self.group)
        flow, hidden = self.model(run.own_rows(tokens), modulation, run)
        if segments[-1].clean:
            return flow, hidden
        both = all_rows(torch.cat([flow[0], hidden[0]], 1), run.shares[-1], self.group)[None]
        return both[..., : flow.shape[2]], both[..., flow.shape[2] :].contiguous()
