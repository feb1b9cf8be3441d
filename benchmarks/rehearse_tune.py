"""The tuner on a CPU, with our kernel at a toy size in Triton's interpreter. `run_all.py` rehearses with it."""

import sys

import torch

from specforce.ops.tuning import Shape
from specforce.tuner.candidates import candidates_for
from specforce.tuner.choices import as_text
from specforce.tuner.session import tune

if __name__ == "__main__":
    shape = Shape(heads=1, head_dim=32, keys=128, rows=8)
    device = torch.device("cpu")
    *_, record = tune(candidates_for(shape, device, sms=2), shape, device, ("rehearsal", 2), seconds=170)
    print(as_text(record))
    sys.exit(any(result["outcome"] != "passed" for result in record["results"].values()))
