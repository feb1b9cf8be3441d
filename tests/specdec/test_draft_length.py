"""The choice of draft lengths, on simulated machines."""

import random

import pytest

from specforce.specdec.verifying import DraftLength

COSTS = {  # of a pass with a draft of k tokens
    "flat": lambda k: 1 + k / 100,
    "rising": lambda k: 1 + k / 4,
    "stairs": lambda k: 1 + 0.6 * (k // 3),
    "a jump": lambda k: 2 + k / 10 if k else 1,
    "dearer than steps": lambda k: 1 + 2 * k,
}


def speed_up(foreseen, cost, fixed=None):
    """Return the speed-up over one pass for each token, with timings that are up to 30 % off.

    `foreseen` says which tokens the drafter gets right.
    """
    rng = random.Random(0)
    chooser = DraftLength()
    position = 0
    total = 0
    while position < len(foreseen):
        k = chooser.choose(24) if fixed is None else fixed
        for is_right in foreseen[position : position + k + 1]:
            chooser.record_token(is_right)
            position += 1
            if not is_right:
                break
        chooser.record_time(k, cost(k) * rng.uniform(1, 1.3))
        total += cost(k)
    return len(foreseen) / total


@pytest.mark.parametrize("machine", COSTS)
@pytest.mark.parametrize("chance", [0, 0.2, 0.5, 0.8, 1])
def test_it_loses_little_whatever_the_drafter(machine, chance):
    rng = random.Random(1)
    assert speed_up([rng.random() < chance for _ in range(2000)], COSTS[machine]) > 0.95


@pytest.mark.parametrize("machine", ["rising", "stairs", "a jump"])
def test_it_beats_every_fixed_length_where_copying_comes_and_goes(machine):
    foreseen = ([True] * 40 + [False] * 20) * 10
    assert speed_up(foreseen, COSTS[machine]) > max(speed_up(foreseen, COSTS[machine], k) for k in range(25))
