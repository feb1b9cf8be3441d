"""Reading checkpoints and LoRAs, in the layouts in which they are published."""
