"""Attention: the public ops, the registry of kernels that can run them, and the choice among those."""

from .api import active_attention, attention_choice, masked_attention, varlen_attention
from .custom import register_attention
from .merge import merge_attention

__all__ = [
    "active_attention",
    "attention_choice",
    "masked_attention",
    "merge_attention",
    "register_attention",
    "varlen_attention",
]
