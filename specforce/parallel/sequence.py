"""One stream on several ranks: each computes its share of a pass's rows, and attends with its share of the heads."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..engine.generator import Config, Generator
from ..engine.passes import Pass
from ..engine.request import Request
from ..engine.runner import Runner
from ..engine.segments import OPS, Segment, split_rows
from ..engine.workspace import Workspace
from ..utils.description import weights_digest
from .exchange import all_rows, check_same, deal, heads_to_rows, rows_to_heads


class SharedPass(Pass):
    """Its `segments` hold this rank's rows, and `whole` everyone's."""

    def __init__(self, config: Config, whole: list[Segment], workspace: Workspace, group: Any) -> None:
        self.whole = whole
        self.group = group
        self.shares = deal([segment.rows for segment in whole], group.size())
        rank = group.rank()
        self.spans = [slice(sum(share[:rank]), sum(share[: rank + 1])) for share in self.shares]
        batch = workspace.layout.batch
        own = [_part(segment, span, batch) for segment, span in zip(whole, self.spans, strict=True)]
        super().__init__(config, own, workspace)

    def own_rows(self, tokens: Tensor) -> Tensor:
        parts = split_rows(tokens, self.whole)
        return torch.cat([part[:, span] for part, span in zip(parts, self.spans, strict=True)], 1)

    def attend(self, layer: int, qkv: Tensor, q_weight: Tensor, k_weight: Tensor) -> Tensor:
        config = self.config
        q, k, v = qkv.chunk(3, 2)
        if len(q_weight) != q.shape[2]:
            raise ValueError("ranks that share a stream norm q and k over all heads; got a weight for each head alone")
        # The norms span all heads, so they come before the exchange.
        q = OPS.rms_norm.default(q, q_weight, config.eps, self.backend)
        k = OPS.rms_norm.default(k, k_weight, config.eps, self.backend)
        own = torch.stack([q, k, v], 2).unflatten(3, (config.num_heads, config.head_dim))

        outputs = [q[:, :0]]
        for segment, share, rows in zip(self.whole, self.shares, split_rows(own, self.segments), strict=True):
            q = self.write_cache(layer, segment, rows_to_heads(rows[0], share, self.group))
            if not self.stops(segment, layer):
                attended = self.attend_cache(layer, segment, q)
                outputs.append(heads_to_rows(attended[0], share, self.group)[None].to(qkv.dtype))
        return torch.cat(outputs, 1)


def _part(segment: Segment, span: slice, batch: int) -> Segment:
    """Some rows of a segment, as much as the work outside self-attention needs."""
    counts = segment.counts
    if batch > 1:
        counts = segment.slots.new_full((batch,), segment.rows // batch) if counts is None else counts
        ends = counts.cumsum(0)
        counts = (ends.clamp(span.start, span.stop) - (ends - counts).clamp(span.start, span.stop)).int()
    steering = segment.steering
    own_steering = None if steering is None else lambda layer: steering(layer)[:, span]
    return segment._replace(slots=segment.slots[:, span], chosen=None, counts=counts, steering=own_steering)


class SharedRunner(Runner):
    """Every rank holds the whole sampler's state, and gets every row's result."""

    def __init__(self, model: Generator, workspace: Workspace, group: Any) -> None:
        super().__init__(model, workspace)
        self.group = group

    def agree(self, decision: Tensor) -> Tensor:
        """The first rank's. Another card may round a score to the other side of the threshold."""
        decision = decision.clone(memory_format=torch.contiguous_format)
        dist.broadcast(decision, group=self.group, group_src=0)
        return decision

    def forward(self, tokens: Tensor, modulation: Tensor, segments: list[Segment]) -> tuple[Tensor, Tensor]:
        run = SharedPass(self.model.config, segments, self.workspace, self.group)
        flow, hidden = self.model(run.own_rows(tokens), modulation, run)
        if segments[-1].clean:
            return flow, hidden
        both = all_rows(torch.cat([flow[0], hidden[0]], 1), run.shares[-1], self.group)[None]
        return both[..., : flow.shape[2]], both[..., flow.shape[2] :].contiguous()


def check_ranks_agree(request: Request, model: Generator | None = None) -> None:
    settings = request.summary()
    if model is not None:
        settings |= {"the dtype": str(model.dtype), "the config": model.config, "the weights": weights_digest(model)}
    check_same(settings, request.config.group, request.layout.device)
