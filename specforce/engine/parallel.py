"""Sequence parallelism for one video on several ranks: what they exchange, and the runner that shares its passes."""

import json
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..utils.description import describe, differences
from .generator import Config, Generator
from .merged_pass import attend_in_order
from .runner import Pass, Runner
from .segments import OPS, Segment, split_rows
from .workspace import Workspace


def deal(segments: Sequence[int], ranks: int) -> list[list[int]]:
    """Return how many of each segment's rows each rank takes. Counts differ by at most one, per segment and in all.

    The last segment's odd rows go to the first ranks, so a rank with no row of a whole chunk never gets one later.
    """
    shares = []
    first = 0
    for rows in reversed(segments):
        each, spare = divmod(rows, ranks)
        shares.append([each + 1 if (rank - first) % ranks < spare else each for rank in range(ranks)])
        first += rows
    return shares[::-1]


def rows_to_heads(x: Tensor, shares: list[int], group: Any) -> Tensor:
    """Exchange this rank's rows [n, parts, H, D] for all rows of its heads, [N, parts, H / ranks, D]."""
    ranks = len(shares)
    rows, parts, heads, width = x.shape
    sent = x.view(rows, parts, ranks, heads // ranks, width).permute(2, 0, 1, 3, 4).flatten(0, 1).contiguous()
    received = x.new_empty((sum(shares), *sent.shape[1:]))
    dist.all_to_all_single(received, sent, shares, [rows] * ranks, group)
    return received


def heads_to_rows(x: Tensor, shares: list[int], group: Any) -> Tensor:
    """Undo `rows_to_heads`: exchange [N, width / ranks] for this rank's rows [n, width]."""
    ranks = len(shares)
    rows = shares[group.rank()]
    received = x.new_empty((ranks * rows, x.shape[1]))
    dist.all_to_all_single(received, x.contiguous(), [rows] * ranks, shares, group)
    return received.view(ranks, rows, x.shape[1]).transpose(0, 1).flatten(1)


def all_rows(x: Tensor, shares: list[int], group: Any) -> Tensor:
    """Gather every rank's rows [n, width], one after another."""
    padded = F.pad(x, (0, 0, 0, max(shares) - len(x)))
    parts = [torch.empty_like(padded) for _ in shares]
    dist.all_gather(parts, padded, group)
    return torch.cat([part[:rows] for part, rows in zip(parts, shares, strict=True)])


def all_values(value: Any, group: Any, device: torch.device) -> list[Any]:
    """Gather every rank's value. It travels as JSON, because torch would unpickle what another machine sent."""
    data = torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8, device=device)
    lengths = all_rows(torch.tensor([[len(data)]], device=device), [1] * group.size(), group).flatten().tolist()
    texts = all_rows(data[:, None], lengths, group).flatten().cpu().split(lengths)
    return [json.loads(text.numpy().tobytes()) for text in texts]


# How far rounding on two GPUs may move one row of a tensor, relative to its norm. Another word moves it far more.
PROMPT_TOLERANCE = 0.1  # after a text encoder's many layers in 16 bits
TOLERANCE = 0.01
RULE = "all ranks must ask for the same work"


def check_same(settings: dict[str, Any], group: Any, device: torch.device) -> None:
    """Raise unless all ranks have the same settings. Only tensors may differ, and only by rounding."""
    description = describe("", settings)
    tensors = {name: value for name, value in sorted(description.items()) if isinstance(value, Tensor)}
    shapes = {name: f"a tensor {list(tensor.shape)}" for name, tensor in tensors.items()}
    first, *others = all_values(description | shapes, group, device)
    for rank, other in enumerate(others, 1):
        if found := differences(first, other, "{} ({} and {})"):
            raise ValueError(f"{RULE}; ranks 0 and {rank} differ in {found}")

    far = [name for name, tensor in tensors.items() if not _is_near_first(name, tensor.to(device), group)]
    for rank, names in enumerate(all_values(far, group, device)):
        if names:
            raise ValueError(f"{RULE}; ranks 0 and {rank} differ in the values of {names[0]}")


def _is_near_first(name: str, tensor: Tensor, group: Any) -> bool:
    own = torch.atleast_2d(tensor.detach()).float().nan_to_num(0, 0, 0)
    first = own.clone(memory_format=torch.contiguous_format)
    dist.broadcast(first, group=group, group_src=0)
    if not tensor.is_floating_point():
        return torch.equal(own, first)
    lengths = first.norm(dim=-1)
    tolerance = PROMPT_TOLERANCE if name.startswith("the prompt") else TOLERANCE
    return bool(((own - first).norm(dim=-1) <= tolerance * lengths.maximum(lengths.mean())).all())


class SharedPass(Pass):
    """A pass that several ranks share. `segments` hold this rank's rows, and `whole` those of all ranks."""

    def __init__(self, config: Config, whole: list[Segment], workspace: Workspace, group: Any) -> None:
        self.whole = whole
        self.group = group
        self.shares = deal([segment.rows for segment in whole], group.size())
        rank = group.rank()
        self.spans = [slice(sum(share[:rank]), sum(share[: rank + 1])) for share in self.shares]
        batch = workspace.layout.batch
        own = [_part(segment, span, batch) for segment, span in zip(whole, self.spans, strict=True)]
        super().__init__(config, own, workspace)

    def attend(self, layer: int, qkv: Tensor, q_weight: Tensor, k_weight: Tensor) -> Tensor:
        config = self.config
        q, k, v = qkv.chunk(3, 2)
        if len(q_weight) != q.shape[2]:
            raise ValueError("ranks that share a stream norm q and k over all heads; got a weight for each head alone")
        # The norms span all heads, so they come before the exchange.
        q = OPS.rms_norm.default(q, q_weight, config.eps, self.backend)
        k = OPS.rms_norm.default(k, k_weight, config.eps, self.backend)
        own = torch.stack([q, k, v], 2).unflatten(3, (config.num_heads, config.head_dim))

        rows = split_rows(own, self.segments)

        def write(number: int) -> Tensor:
            heads = rows_to_heads(rows[number][0], self.shares[number], self.group)
            return self.write_cache(layer, self.whole[number], heads)

        def attend(number: int, q: Tensor) -> Tensor:
            attended = self.attend_cache(layer, self.whole[number], q)
            return heads_to_rows(attended[0], self.shares[number], self.group)[None].to(qkv.dtype)

        outputs = attend_in_order(self.whole, self.is_last(layer), write, attend)
        return torch.cat([q[:, :0], *outputs], 1)


def _part(segment: Segment, span: slice, batch: int) -> Segment:
    """Return a span of a segment's rows, with as many fields as the work outside self-attention needs."""
    counts = segment.counts
    if batch > 1:
        counts = segment.slots.new_full((batch,), segment.rows // batch) if counts is None else counts
        ends = counts.cumsum(0)
        counts = (ends.clamp(span.start, span.stop) - (ends - counts).clamp(span.start, span.stop)).int()
    steering = segment.steering
    own_steering = None if steering is None else lambda layer: steering(layer)[:, span]
    return segment._replace(slots=segment.slots[:, span], chosen=None, counts=counts, steering=own_steering)


class SharedRunner(Runner):
    """A runner whose passes several ranks share. Each holds the whole sampler's state, and gets every row's result."""

    def __init__(self, model: Generator, workspace: Workspace, group: Any) -> None:
        super().__init__(model, workspace)
        self.group = group

    def agree(self, decision: Tensor) -> Tensor:
        """Broadcast rank 0's tensor, because another GPU may round a score to the other side of the threshold."""
        decision = decision.clone(memory_format=torch.contiguous_format)
        dist.broadcast(decision, group=self.group, group_src=0)
        return decision

    def ranks_differ(self, x: Tensor) -> bool:
        differs = (~torch.isclose(x, self.agree(x), rtol=1e-4, atol=1e-4)).any().int()
        dist.all_reduce(differs, group=self.group)
        return bool(differs)

    def forward(self, tokens: Tensor, modulation: Tensor, segments: list[Segment]) -> tuple[Tensor, Tensor]:
        run = SharedPass(self.model.config, segments, self.workspace, self.group)
        own = [part[:, span] for part, span in zip(split_rows(tokens, segments), run.spans, strict=True)]
        flow, hidden = self.model(torch.cat(own, 1), modulation, run)
        if segments[-1].clean:
            return flow, hidden
        both = all_rows(torch.cat([flow[0], hidden[0]], 1), run.shares[-1], self.group)[None]
        return both[..., : flow.shape[2]], both[..., flow.shape[2] :].contiguous()
