"""Reading the generator of Self-Forcing, LongLive or a fork: a wrapper whose `model` is the network."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

from ..engine import TRAINING_STEPS

GLOBAL = -1  # the `local_attn_size` of a window that does not slide
SERVED = "_forward_inference"  # the network's method that runs on a KV cache, which `accelerate` replaces
KEEPS_NO_SINK = "sink_recache_after_switch"  # a keyword of that method that only LongLive 1.0 has
NETWORK_NEEDS = (SERVED, "blocks", "patch_embedding", "text_embedding", "num_heads", "text_len", "eps")
ATTENTION_NEEDS = ("o", "sink_size", "local_attn_size", "max_attention_size")


class Attention(NamedTuple):
    """The settings of the self-attention layers, which callers' scripts change between calls."""

    sink: int  # frames
    global_sink: int  # frames that stay beside a pinned shot, in LongLive 2.0
    size: int  # frames, or GLOBAL
    most_keys: int


def network_of(generator: Any) -> Any:
    """Return the network without PEFT's wrapper, which a script may add at any time."""
    return generator.model.get_base_model() if hasattr(generator.model, "get_base_model") else generator.model


def is_generator(candidate: Any) -> bool:
    return hasattr(getattr(candidate, "model", None), "patch_embedding")


def check_interface(generator: Any) -> None:
    """Raise unless the network has every attribute that specforce reads. Class names do not tell: forks keep them."""
    network = network_of(generator)
    missing = [name for name in NETWORK_NEEDS if not hasattr(network, name)]
    if not missing:
        attention = getattr(network.blocks[0], "self_attn", None)
        missing = [f"self_attn.{name}" for name in ATTENTION_NEEDS if not hasattr(attention, name)]
    if missing:
        raise refusal(generator, f"it has no {missing[0]}, so it keeps its cache in a way that we do not know")


def attention_of(generator: Any) -> Attention:
    layers = {
        Attention(each.sink_size, getattr(each, "global_sink_size", 0), each.local_attn_size, each.max_attention_size)
        for each in (block.self_attn for block in network_of(generator).blocks)
    }
    if len(layers) > 1:
        raise refusal(generator, "its layers differ in sink_size, local_attn_size or max_attention_size")
    return layers.pop()


def rope_of(network: Any) -> tuple[float, float]:
    """Return the offset and the scale of the frames' positions, which LongLive 2.0 sets on its network."""
    if not hasattr(network, "rope_temporal_offset"):
        return 0.0, 1.0
    if network.use_relative_rope:
        raise ValueError("an accelerated generator cannot honour use_relative_rope; leave it out")
    offset = 0.0 if network.rope_temporal_offset is None else network.rope_temporal_offset
    if not isinstance(offset, Real):
        raise ValueError(f"an accelerated generator takes one number as rope_temporal_offset; got {offset!r}")
    return float(offset), float(network.t_scale)


def own_method(network: Any, name: str) -> Callable[..., Any]:
    """Return the method of the network's class, whatever has been set on the instance."""
    return getattr(type(network), name).__get__(network)


def protects_sink(network: Any) -> bool:
    """Whether writing frames again leaves the sink as it is, unless the call says otherwise."""
    return KEEPS_NO_SINK in inspect.signature(own_method(network, SERVED)).parameters


def is_krea(network: Any) -> bool:
    return hasattr(network.blocks[0].self_attn, "fused_projections")


def is_refill(network: Any) -> bool:
    """Return whether this is a refill: Krea's server empties the cache before each chunk, and refills it in one call.

    That call runs under a block-causal mask.
    """
    return is_krea(network) and network.block_mask is not None


def sigma_lookup(generator: Any) -> Callable[[float], float]:
    """Return a function from a timestep to the generator's sigma: that of the nearest timestep in its scheduler."""
    scheduler = getattr(generator, "scheduler", None)

    @lru_cache(128)
    def sigma(timestep: float) -> float:
        if scheduler is None or timestep == 0:
            return timestep / TRAINING_STEPS
        return float(scheduler.sigmas[(scheduler.timesteps - timestep).abs().argmin()])

    return sigma


def refusal(generator: Any, cause: str) -> ValueError:
    kind = type(network_of(generator))
    return ValueError(f"accelerate cannot take over this {kind.__module__}.{kind.__name__}: {cause}")
