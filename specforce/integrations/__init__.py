"""Our engine and our kernels inside other people's pipelines."""

from .diffusers_wan import WanAttnProcessor

__all__ = ["WanAttnProcessor"]
