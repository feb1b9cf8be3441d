"""The useful work of a pass and of a clip, from a family's terms."""

from typing import NamedTuple

from torch import Tensor

from ..engine import Config, Window
from ..models.families import family_of
from ..models.family import Terms
from ..refresh import feature_count

STEPS = 4


class PassWork(NamedTuple):
    """A pass's useful FLOPs, and the numbers that it must move."""

    linear_flops: int = 0  # of the blocks' linear layers
    attention_flops: int = 0  # of self-attention
    other_flops: int = 0
    weights: int = 0  # of those layers
    cached: int = 0  # numbers read from the KV cache
    layer_rows: int = 0  # rows times the layers that they pass

    @property
    def flops(self) -> int:
        return self.linear_flops + self.attention_flops + self.other_flops

    def merged(self, other: "PassWork") -> "PassWork":
        """Both in one pass, which reads the weights once."""
        return PassWork(*map(sum, zip(self, other, strict=True)))._replace(weights=max(self.weights, other.weights))


def terms_of(config: Config) -> Terms:
    return family_of(config).benchmark.terms(config)


def step_work(config: Config, videos: int, rows: int, keys: int, is_clean: bool = False) -> PassWork:
    """Of `rows` in all, each on `keys`. A clean pass ends at its last layer's keys and values."""
    terms = terms_of(config)
    dim = config.dim
    layers = config.num_layers - is_clean
    weights = layers * terms.block + is_clean * 3 * dim * dim
    cached = 2 * terms.attentions * layers * (keys + terms.prefix_keys) * dim  # of one video
    others = terms.embedding + (not is_clean) * terms.head + 2 * layers * dim * terms.text_keys
    return PassWork(2 * rows * weights, 2 * rows * cached, 2 * rows * others, weights, videos * cached, rows * layers)


def refresh_flops(config: Config, tokens: int, committed: float, rank: int) -> float:
    """Of one step. The first layer's projections run on all of a chunk's tokens, and the maps on the committed."""
    first_layer = terms_of(config).embedding + 3 * config.dim**2
    maps = (config.num_layers - 1) * (4 * config.dim + feature_count(config.out_dim)) * rank
    return 2 * (tokens * first_layer + committed * maps)


def history_work(config: Config, window: Window, videos: int, per_frame: int, start: int) -> PassWork:
    """What comes before the chunk at frame `start`: the clean pass of the one before, or the pass of a whole memory."""
    if not terms_of(config).memory_pass:
        return step_work(config, videos, videos * window.chunk * per_frame, window.live(start) * per_frame, True)
    tokens = (window.live(start + window.chunk) - window.chunk) * per_frame
    return step_work(config, videos, videos * tokens, tokens, is_clean=True)


def ideal_long_video(config: Config, window: Window, depths: Tensor) -> float:
    """The speed-up that the saved work allows on a full window. A clean pass counts as one step."""
    per_frame = depths[0, 0].numel()
    history = 1.0
    if terms_of(config).memory_pass and window.size is not None:
        step = step_work(config, 1, window.chunk * per_frame, window.size * per_frame)
        history = history_work(config, window, 1, per_frame, window.size).flops / step.flops
    return (STEPS + history) / (float(depths.double().mean()) + history)


def chunk_passes(config: Config, window: Window, depths: Tensor) -> list[list[PassWork]]:
    """Each chunk's passes: its active rows against live keys. The first has the clean pass of the chunk before."""
    B, frames = depths.shape[:2]
    per_frame = depths[0, 0].numel()
    once = PassWork(other_flops=2 * B * window.chunk * per_frame * terms_of(config).once)
    chunks = []
    for start in range(0, frames, window.chunk):
        own = depths[:, start : start + window.chunk].flatten(1)
        keys = window.live(start + window.chunk) * per_frame
        masks = [own >= step for step in range(1, max(int(own.max()), 1) + 1)]
        passes = [step_work(config, int(active.any(1).sum()), int(active.sum()), keys) for active in masks]
        passes[0] = passes[0].merged(once)
        if start:
            passes[0] = passes[0].merged(history_work(config, window, B, per_frame, start))
        chunks.append(passes)
    return chunks


def chunk_flops(config: Config, window: Window, depths: Tensor) -> list[float]:
    return [float(sum(work.flops for work in passes)) for passes in chunk_passes(config, window, depths)]
