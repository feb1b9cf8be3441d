"""HY-WorldPlay's distilled autoregressive generator: HunyuanVideo 1.5 with actions and a camera attention."""
