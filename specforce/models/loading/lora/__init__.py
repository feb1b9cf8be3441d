"""LoRAs from files, folders and live modules, each read as a list of (layer, update, scale)."""

from .reader import Lora, Loras, as_loras, lora_files, open_lora, read_lora, split_own_lora, with_held_lora
from .updates import Update, merge

__all__ = [
    "Lora",
    "Loras",
    "Update",
    "as_loras",
    "lora_files",
    "merge",
    "open_lora",
    "read_lora",
    "split_own_lora",
    "with_held_lora",
]
