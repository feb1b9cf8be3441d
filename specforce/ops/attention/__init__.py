"""Attention: the public ops, the registry of kernels that can run them, and the choice among those."""
