"""Flash attention against a KV cache. Read `plain.py` first: `hopper.py` does the same sums in another order.

plain.py    the portable Triton kernel, for every supported GPU
int8.py     that kernel's inner loop on an 8-bit cache
plan.py     tile sizes, and the split-K schedule that maps rows, heads and splits of the keys to programs
jobs.py     the host side of that schedule: grid, scratch and launch
ranges.py   turns key ranges into lists of key blocks
merge.py    combines the partial results of the splits
cross.py    cross-attention to a prompt, fused with the query's RMS norm
hopper.py   the warp-specialised Gluon kernel for sm_90
"""
