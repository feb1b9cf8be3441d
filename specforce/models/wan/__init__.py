"""The causal Wan 2.1 generator, which LongLive, Self-Forcing, Causal-Forcing and LingBot-World share."""
