"""Which segments share a pass."""

import pytest
from support import randn

from specforce import generate
from specforce.engine import Runner

STEP = ["step"]


@pytest.mark.parametrize("merge, between_chunks", [(True, [["clean", "step"]]), (False, [["clean"], STEP])])
def test_a_clean_pass_joins_the_next_step_and_the_last_chunk_has_none(model, monkeypatch, merge, between_chunks):
    passes = []
    run = Runner.run

    def watched(runner, *segments, **options):
        passes.append(["clean" if segment.clean else "step" for segment in segments])
        return run(runner, *segments, **options)

    monkeypatch.setattr(Runner, "run", watched)
    generate(model, randn(1, 3, 10), frames=6, size=(4, 4), verifier=None, merge=merge)
    assert passes == 4 * [STEP] + between_chunks + 3 * [STEP]
