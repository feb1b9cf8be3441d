"""The useful FLOPs of a pass and of a clip, by formula. They leave out padding, and give a speed-up's ideal."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from torch import Tensor, nn

from ..context import mean_frames
from ..engine import Config, ContextPolicy, Video, Window
from ..models.families import family_of
from ..models.family import Terms
from ..models.precision import precision_of
from ..sampling.refresh import feature_count

Context = Sequence[ContextPolicy]


class PassWork(NamedTuple):
    """A pass's useful FLOPs."""

    linear_flops: int = 0  # in the blocks' linear layers
    attention_flops: int = 0  # in self-attention
    other_flops: int = 0

    @property
    def flops(self) -> int:
        return self.linear_flops + self.attention_flops + self.other_flops


def terms_of(config: Config) -> Terms:
    return family_of(config).benchmark.terms(config)


def step_work(config: Config, rows: int, keys: int, is_clean: bool = False) -> PassWork:
    """Count a pass of `rows` that each read `keys`. A clean pass ends at its last layer's keys and values."""
    terms = terms_of(config)
    dim = config.dim
    layers = config.num_layers - is_clean
    weights = layers * terms.block + is_clean * 3 * dim * dim
    cached = 2 * terms.attentions * layers * (keys + terms.prefix_keys) * dim  # per row, against one video's keys
    others = terms.embedding + (not is_clean) * terms.head + 2 * layers * dim * terms.text_keys
    return PassWork(2 * rows * weights, 2 * rows * cached, 2 * rows * others)


def refresh_flops(config: Config, tokens: int, committed: float, rank: int) -> float:
    """Return the FLOPs of one step's KV refresh.

    The first layer runs on all `tokens`, and the maps on the `committed`.
    """
    first_layer = terms_of(config).embedding + 3 * config.dim**2
    maps = (config.num_layers - 1) * (4 * config.dim + feature_count(config.out_dim)) * rank
    return 2 * (tokens * first_layer + committed * maps)


class ChunkWork(NamedTuple):
    """Counts the passes of the chunk at frame `start`, on the keys that the heads read."""

    config: Config
    window: Window
    per_frame: int
    start: int
    context: Context = ()

    def step(self, videos: int = 1, rows: int | None = None, is_clean: bool = False) -> PassWork:
        keys = round(mean_frames(self.context, self.config, self.window, self.start, is_clean) * self.per_frame)
        rows = videos * self.window.chunk * self.per_frame if rows is None else rows
        return step_work(self.config, rows, keys, is_clean)

    def history(self, videos: int = 1) -> PassWork:
        """Count the pass before the chunk's steps: the previous chunk's clean pass, or a world model's memory pass."""
        if not terms_of(self.config).memory_pass:
            return self._replace(start=self.start - self.window.chunk).step(videos, is_clean=True)
        tokens = (self.window.live(self.start + self.window.chunk) - self.window.chunk) * self.per_frame
        return step_work(self.config, videos * tokens, tokens, is_clean=True)


def chunk_cost(video: Video, steps: float) -> float:
    """Return the cost of the current chunk and the pass before it, in exact full passes.

    A FLOP in 8 bits counts half.
    """
    chunk = ChunkWork(video.model.config, video.window, video.layout.frame_tokens, video.start, video.config.context)
    is_fp8 = precision_of(cast(nn.Module, video.model)) == "fp8"
    is_int8 = video.config.attention == "int8"
    passes = chunk.step(), chunk.history()
    step, history = (x.flops - (is_fp8 * x.linear_flops + is_int8 * x.attention_flops) / 2 for x in passes)
    return (steps * step + history) / chunk._replace(context=()).step().flops


def later_mean_steps(depths: Tensor, chunk: int) -> float:
    """Return the mean steps of the chunks after the first, as `--mean-steps` counts them; or those of an only chunk."""
    later = depths[:, chunk:] if depths.shape[1] > chunk else depths
    return float(later.double().mean())


def ideal_long_video(config: Config, window: Window, depths: Tensor, steps: int, context: Context = ()) -> float:
    """Return the ideal speed-up over running all `steps`, on a full window.

    A clean pass that reads the same keys as a step counts as one step.
    """
    history = 1.0
    if (terms_of(config).memory_pass or context) and window.size is not None:
        chunk = ChunkWork(config, window, depths[0, 0].numel(), 4 * window.size * window.chunk, context)
        history = chunk.history().flops / chunk.step().flops
    return (steps + history) / (later_mean_steps(depths, window.chunk) + history)


def chunk_flops(config: Config, window: Window, depths: Tensor, context: Context = ()) -> list[float]:
    """Return each chunk's FLOPs at depths [B, F, H/2, W/2]. They include the clean pass of the chunk before."""
    B, frames = depths.shape[:2]
    per_frame = depths[0, 0].numel()
    once = 2 * B * window.chunk * per_frame * terms_of(config).once
    totals = []
    for start in range(0, frames, window.chunk):
        chunk = ChunkWork(config, window, per_frame, start, context)
        rows = int(depths[:, start : start + window.chunk].sum())  # over all of its steps
        history = chunk.history(B).flops if start else 0
        totals.append(float(once + history + chunk.step(rows=rows).flops))
    return totals
