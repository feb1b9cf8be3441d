"""Flash attention against a KV cache. Read `plain.py` first: the other kernel does the same sums in another order.

plain.py    the Triton kernel, for every card
int8.py     its steps on an 8-bit cache
plan.py     how rows, heads and splits of the keys become programs; `jobs.py` is its host side
ranges.py   turns key ranges into lists of blocks
merge.py    joins the results of the splits
cross.py    attention to a prompt, with the query's norm
hopper.py   the warp-specialised Gluon kernel for sm_90
"""
