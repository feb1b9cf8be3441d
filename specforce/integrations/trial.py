"""Checking that the caller's network computes what specforce's does.

Forks keep the class names but change the maths.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from ..engine import Window
from .their_cache import END, FILLED, Placeholder
from .their_generator import GLOBAL, SERVED, is_krea, network_of, own_method, refusal

SIZE = (8, 12)  # the size of a trial's latents
KREA_SIZE = (60, 104)  # the only one at which Krea's code counts positions in frames
TIMESTEPS = (750, 0)
EVICTIONS = 2  # chunks that a short video runs after its window is full
MOST_CHUNKS = 21  # for a window that does not slide, which at a small size has room for thousands
ROUNDING = 1e-4  # an error that counts as none
MOST_ERROR = 0.15  # where the caller's attention runs in 16 bits, as on any GPU; rounding adds up over the layers
MOST_GROWTH = 3  # the factor by which the error may grow in the chunks after the window is full
FAILURES = (RuntimeError, AssertionError, AttributeError, LookupError, TypeError, ValueError)


class Trial(NamedTuple):
    """The outputs and behaviour of a network on a short video."""

    outputs: dict[str, Sequence[Tensor]]  # for each chunk
    caches_prompt: bool
    keeps_sink: bool


class ShortVideo:
    """Seeded calls of a generator, until frames have left the window if it slides.

    is_served:  specforce serves the calls, so the caller's cache needs no memory
    """

    def __init__(self, generator: Any, window: Window, size: Sequence[int], batch: int, is_served: bool) -> None:
        network = network_of(generator)
        like = network.patch_embedding.weight
        self.generator = generator
        self.window = window
        self.frame_tokens = size[0] * size[1] // 4
        self.shape = batch, window.chunk, like.shape[1], *size
        self.like = like
        self.seeded = torch.Generator().manual_seed(0)
        self.prompt = self._drawn(batch, 8, network.text_embedding[0].weight.shape[1]) / 10
        slots = (window.size or 0) * self.frame_tokens
        empty = like.new_zeros(()).expand(batch, slots, network.num_heads, len(like) // network.num_heads)
        allocate = Placeholder.like if is_served else torch.clone

        def layer_cache() -> dict[str, Any]:
            ends = [0, 0] if is_krea(network) else torch.zeros(2, 1, dtype=torch.int64, device=like.device)
            return {"k": allocate(empty), "v": allocate(empty), END: ends[0], FILLED: ends[1]}

        self.kv_cache = [layer_cache() for _ in network.blocks]
        self.crossattn_cache = [{"is_init": False} for _ in network.blocks]

    def chunks(self, timesteps: Sequence[float], slides: bool) -> Iterator[Tensor]:
        """Yield the flows of each chunk's calls."""
        count = (self.window.size or 0) // self.window.chunk
        for number in range(count + EVICTIONS if slides else min(count, MOST_CHUNKS)):
            x = self._drawn(*self.shape)
            yield torch.cat([self._flow(x, timestep, number) for timestep in timesteps])

    def _flow(self, x: Tensor, timestep: float, chunk: int) -> Tensor:
        flow, _ = own_method(self.generator, "forward")(
            noisy_image_or_video=x,
            conditional_dict={"prompt_embeds": self.prompt},
            timestep=torch.full(x.shape[:2], timestep, device=x.device),
            kv_cache=self.kv_cache,
            crossattn_cache=self.crossattn_cache,
            current_start=chunk * self.window.chunk * self.frame_tokens,
        )
        return flow

    def _drawn(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.seeded).to(self.like)


@contextmanager
def set_up_for(network: Any, window: Window, size: Sequence[int], slides: bool) -> Iterator[None]:
    """Give the network this window within the block, and bypass any wrapper of its `forward`."""
    settings: dict[str, Any] = {
        "sink_size": window.sink,
        "local_attn_size": window.size if slides else GLOBAL,
        "max_attention_size": (window.size or 0) * size[0] * size[1] // 4,
    }
    with ExitStack() as changes:
        changes.enter_context(patch.dict(vars(network), forward=own_method(network, "forward"), block_mask=None))
        for block in network.blocks:
            changes.enter_context(patch.multiple(block.self_attn, **settings))
        yield


def run_trial(
    generator: Any, window: Window, slides: bool, served: Callable[..., Tensor] | None, out: nn.Module
) -> Trial:
    """Make a short video, with the network's own code or with `served`.

    out:  the output layer of the first self-attention. In 16 bits it shows differences that the flow would hide
    """
    network = network_of(generator)
    for name, module in network.named_modules():
        if module is not network and (module._forward_hooks or module._forward_pre_hooks):
            raise refusal(generator, f"{name} has a hook, which our engine would not call")
    size = KREA_SIZE if is_krea(network) else SIZE
    window = replace(window, size=window.size or window.sink + (1 + EVICTIONS) * window.chunk)
    attended, flows, sinks = [], [], []
    with (
        set_up_for(network, window, size, slides),
        out.register_forward_hook(lambda _, x, y: attended.append(y.clone())),
    ):
        vars(network)[SERVED] = served or own_method(network, SERVED)
        try:
            video = ShortVideo(generator, window, size, batch=1, is_served=served is not None)
            for flow in video.chunks(TIMESTEPS, slides):
                flows.append(flow)
                if served is None:
                    sinks.append(video.kv_cache[0]["v"][:, : window.sink * video.frame_tokens].clone())
        except FAILURES as error:
            raise refusal(generator, f"it cannot be compared with ours, as a small video fails: {error!r}") from error
    keeps_sink = not (sinks and slides) or torch.equal(sinks[-1 - EVICTIONS], sinks[-1])
    outputs = {"first self-attention": torch.cat(attended).chunk(len(flows)), "flow": flows}
    return Trial(outputs, video.crossattn_cache[0]["is_init"], keeps_sink)


def compare(generator: Any, theirs: Trial, ours: Trial) -> None:
    """Raise unless the two trials differ only by rounding."""
    if not theirs.keeps_sink:  # checked directly, as the change may be too small to show in 16-bit flows
        raise refusal(generator, "its attention sink changes as frames leave the window")
    like = network_of(generator).patch_embedding.weight
    limit = ROUNDING if like.is_cpu and like.dtype == torch.float32 else MOST_ERROR
    for name, chunks in theirs.outputs.items():
        pairs = zip(chunks, ours.outputs[name], strict=True)
        errors = [float((right.float() - got).norm() / right.float().norm()) for right, got in pairs]
        early = max(errors[:-EVICTIONS] or errors)
        allowed = min(limit, max(MOST_GROWTH * early, ROUNDING))
        for number, error in enumerate(errors, 1):
            if not error <= allowed:
                raise refusal(generator, f"its {name} differs from ours by {100 * error:.2g} % in chunk {number}")
