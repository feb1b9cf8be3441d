"""Checks and times one kernel case of one checkout, for `one_op.py`, which starts it as a script.

The checkout may be of an earlier release, so this uses nothing of it but `specforce.bench.kernel_cases`.
Requests come as lines on stdin, and each gets a line of JSON.
"""

import json
import os
import runpy
import sys
from pathlib import Path
from typing import Any

TIMER = Path(__file__).parents[2] / "ops" / "testing" / "cold_timer.py"  # this checkout's, for both sides


def main(checkout: str, request: dict[str, Any]) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a kernel prints must not pass for a reply
    sys.path[0] = checkout
    # An editable install's finder would supply, from its own checkout, any module that this one lacks.
    sys.meta_path[:] = [finder for finder in sys.meta_path if "specforce" not in finder.__module__]

    import torch

    from specforce.bench import kernel_cases

    changes = request["changes"]
    if "dtype" in changes:
        changes["dtype"] = getattr(torch, changes["dtype"])
    cases = {case.id: case for case in kernel_cases(request["shape"], **changes)}
    if request["case"] not in cases:
        raise ValueError(f"it has no case {request['case']}")
    case = cases[request["case"]]
    device = torch.device(request["device"])
    time_call = runpy.run_path(str(TIMER))["time_call"]
    inputs = case.inputs(device)

    def fresh_inputs() -> dict[str, Any]:
        """Copy the inputs, which the op may write to. New addresses also even out the luck of alignment."""
        return {name: x.clone() if torch.is_tensor(x) else x for name, x in inputs.items()}

    with torch.inference_mode():
        expected = case.reference(inputs)
        outputs = case.run(fresh_inputs(), request["backend"])
        check: dict[str, Any]
        try:
            check = {"ok": True, "error": case.check(outputs, expected)}
        except AssertionError as failure:
            check = {"ok": False, "problem": str(failure)}
        shapes = {name: list(x.shape) for name, x in inputs.items() if torch.is_tensor(x)}
        loaded_extension = device.type == "cuda" and "specforce._cuda" in sys.modules
        print(json.dumps({"check": check, "shapes": shapes, "loaded_extension": loaded_extension}), file=replies)

        for _ in sys.stdin:
            own = fresh_inputs()
            seconds, _ = time_call(lambda own=own: case.run(own, request["backend"]), device)
            print(seconds, file=replies)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
