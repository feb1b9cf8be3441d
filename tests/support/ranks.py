"""What each rank of test_parallel.py runs: python ranks.py JOB, with torch.distributed's variables set."""

import copy
import os
import sys
import time
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from specforce import Window, generate, stream
from specforce.context import Recent
from specforce.engine import parallel, workspace
from specforce.methods import MotionCache, TaylorSeer
from specforce.models.families import random_model
from specforce.verifiers import FixedBudget, FixedDepths, Oracle, TrainingFree, Verifier
from specforce.verifiers.learned import Head
from specforce.world import Camera, Scene, poses_from_actions
from support import DEVICE, TINY, WORLD, assert_near, randn
from support.golden import golden_error

FOUR_HEADS = {"dim": 128, "num_heads": 4}


class Disagreeing(TrainingFree):
    def score(self, draft):
        return super().score(draft) + dist.get_rank()


class WithHead(Verifier):
    reads_hidden = True

    def __init__(self):
        self.head = Head(128).to(DEVICE)

    def score(self, draft):
        scores = self.head(draft.hidden)
        return scores - scores.mean()

    def threshold(self, step):
        return 0


def same(group):
    model, world = (random_model(replace(config, **FOUR_HEADS), device=DEVICE) for config in (TINY, WORLD))
    prompts, shares, attend = {0: randn(2, 3, 10), 6: randn(2, 4, 10)}, [], parallel.SharedPass.attend
    parallel.SharedPass.attend = lambda self, layer, qkv, *rest: (
        shares.append(qkv.shape[1]) or attend(self, layer, qkv, *rest)
    )
    lonely = torch.ones(2, 9, 3, 3, dtype=torch.int64)
    lonely[1, 4, 1, 1], lonely[0, 7:, 0] = 4, 2
    scene = Scene(randn(1, 5, 9, 6, 6), Camera(poses_from_actions("left 32"), chunk=3))
    usual = {"frames": 9, "size": (6, 6), "window": Window(3, 2, 6, relative=True)}
    for generator, options in [
        (model, {"verifier": TrainingFree(0.97, 0.8)}),
        (model, {"verifier": FixedDepths(lonely), "merge": False}),
        (model, {"verifier": WithHead()}),
        (model, {"verifier": FixedBudget(TrainingFree(), (0, 0.2, 0.6)), "context": Recent(1, 0)}),
        (model, {"verifier": Oracle(1.1)}),
        (model, {"method": MotionCache(1.1), "initial_latents": randn(1, 3, 3, 6, 6)}),
        (world, {"verifier": FixedDepths(lonely), "conditioning": scene}),
        (model, {"size": (2, 2), "window": Window(1, 1, 3)}),
    ]:
        alone, shared = (generate(generator, prompts, group=ranks, **usual | options) for ranks in (None, group))
        assert torch.equal(shared.depths, alone.depths), options
        assert_near(shared.latents, alone.latents, 1e-5)
    one, part = (space.cache.keys[0].numel() for space in workspace._idle[model])
    assert one == part * group.size()
    rows = torch.tensor(parallel.all_values(shares, group, model.device))
    assert (rows.amax(0) - rows.amin(0)).max() == 1 and rows.min() == 0

    alone, shared = (generate(model, prompts, group=ranks, attention="int8", **usual) for ranks in (None, group))
    assert_near(shared.latents, alone.latents, 2e-3)  # a few numbers round the other way

    alone = generate(model, prompts, verifier=TrainingFree(0.97, 0.8), **usual)
    assert torch.equal(
        generate(model, prompts, verifier=Disagreeing(0.97, 0.8), group=group, **usual).depths, alone.depths
    )
    odd = group.rank() % 2
    tuned = copy.deepcopy(model)
    tuned.blocks[0].q_norm[3] += odd / 100
    turning = Camera(poses_from_actions(f"yaw-left 32 {1 + odd}"), chunk=3)
    long_prompt = randn(1, 200, 10)
    generate(model, long_prompt.bfloat16() if odd else long_prompt, frames=3, size=(2, 2), group=group)
    long_prompt[0, -1] += odd  # its last word
    with pytest.raises(ValueError, match="differ in the values of the prompt"):
        generate(model, long_prompt, frames=3, size=(2, 2), group=group)
    for generator, options, message in [
        (random_model(TINY, device=DEVICE), {}, f"3 heads, as 1, 3 do; got {group.size()}"),
        (model, {"seed": group.rank()}, "differ in the seed"),
        (model, {"verifier": TrainingFree(0.5 + odd)}, "differ in the method.verifier.redundancy"),
        (model, {"verifier": FixedDepths(lonely + odd * (lonely == 2))}, "values of the method.verifier.depths"),
        (model, {"attention": ("auto", "torch")[odd]}, "differ in attention"),
        (tuned, {}, "differ in the weights"),
        (world, {"conditioning": Scene(scene.image, turning)}, "conditioning.camera"),
        (model, {"method": TaylorSeer(2)}, "cannot share"),
        (model, {"context": Recent(1, 0, [[True] * 4] * 2)}, "cannot share"),
    ]:
        with pytest.raises(ValueError, match=message):
            generate(generator, prompts, group=group, **usual, **options)

    chunks = stream(model, prompts[0], group=group, **usual)
    next(chunks)
    if odd:
        chunks.switch(prompts[6])
    with pytest.raises(ValueError, match="differ in the prompt that is switched to"):
        next(chunks)

    if group.size() == 2:
        small, options = randn(1, 3, 10), {"frames": 2, "size": (2, 6), "window": Window(1, 0, 2)}
        options["verifier"] = FixedDepths(torch.tensor([[[[1, 2, 1]]] * 2]))
        assert_near(
            generate(model, small, group=group, backend="triton", **options).latents,
            generate(model, small, **options).latents,
            1e-4,
        )


def golden(group):
    assert golden_error("longlive-depths", group=group) < 1e-4


def stall(group):
    """The last rank stops in the middle of a chunk: it dies, or hangs. The others must raise."""

    class Stopping(TrainingFree):
        def score(self, draft):
            if group.rank() == group.size() - 1:
                time.sleep(float(sys.argv[2]))
                os._exit(3)
            return super().score(draft)

    model = random_model(replace(TINY, **FOUR_HEADS), device=DEVICE)
    group = dist.new_group(timeout=timedelta(seconds=3))
    generate(model, randn(1, 3, 10), frames=6, size=(4, 4), verifier=Stopping(), group=group)


if __name__ == "__main__":
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["RANK"]))
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", timeout=timedelta(seconds=120))
    torch.manual_seed(0)
    {"same": same, "golden": golden, "stall": stall}[sys.argv[1]](dist.group.WORLD)
    dist.destroy_process_group()
