"""Recomputing the first layer's keys and values. They depend on a token's own input alone, so this is exact."""

from contextlib import suppress

import torch
from torch import Tensor

from ..engine.passes import Pass
from ..engine.runner import Runner
from ..engine.segments import Segment


class _Written(Exception):
    """Ends a model's forward once its first layer has written the cache."""


class _FirstLayerPass(Pass):
    def attend(self, layer: int, qkv: Tensor, q_weight: Tensor, k_weight: Tensor) -> Tensor:
        self.write_cache(layer, self.segments[0], qkv, q_weight, k_weight)
        raise _Written


def recompute_first_layer(runner: Runner, segment: Segment, mask: Tensor) -> None:
    """For the rows in a mask [1, N]. All rows are computed, so that the shape never changes."""
    assert segment.modulation is not None
    segments = [segment._replace(slots=torch.where(mask, segment.slots, -1))]
    run = _FirstLayerPass(runner.model.config, segments, runner.workspace)
    with suppress(_Written):
        runner.model(runner.model_input(segments), segment.modulation, run)
