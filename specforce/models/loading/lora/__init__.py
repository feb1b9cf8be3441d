"""LoRAs from files, folders and live modules, each read as a list of (layer, update, scale)."""

from .reader import Lora, Loras, as_loras, lora_files, open_lora

__all__ = ["Lora", "Loras", "as_loras", "lora_files", "open_lora"]
