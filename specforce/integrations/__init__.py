"""Running specforce's engine and kernels inside other projects' pipelines."""

from .diffusers_wan import WanAttnProcessor

__all__ = ["WanAttnProcessor"]
