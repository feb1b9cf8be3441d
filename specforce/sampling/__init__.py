"""The loops over chunks and steps, and their entry points. `speculative.py` is the paper's algorithm."""
