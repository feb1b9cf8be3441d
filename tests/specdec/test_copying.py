"""What `CopyDrafter` proposes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from specforce.specdec import CopyDrafter
from specforce.specdec.drafter import Source

TOKENS = st.lists(st.integers(0, 4), min_size=1, max_size=12)


def searched(source, output, match):
    """Return the next token, by trying every place."""
    for size in range(min(match, len(output)), 0, -1):
        for text in (source, output):
            for end in range(size, len(text)):
                if text[end - size : end] == output[-size:]:
                    return text[end]
    return -1


@settings(max_examples=60)
@given(TOKENS, TOKENS, st.integers(1, 4))
def test_against_a_plain_search(source, output, match):
    ids = torch.tensor([[1] * (len(source) + 2), [0, *source, 0]])
    mask = torch.tensor([False, *[True] * len(source), False]).expand(2, -1)
    propose = CopyDrafter(5, match).start(Source(ids, mask, None))
    for length in range(1, len(output) + 1, 2):
        expected = output[:length]
        for _ in range(5):
            expected.append(-1 if expected[-1] < 0 else searched(source, expected, match))
        draft = propose(torch.tensor([1]), torch.tensor([output]), torch.tensor([length]))
        assert draft.tolist() == [expected[length:]]


@pytest.mark.parametrize("options", [{"k": 0}, {"k": 256}, {"match": 0}, {"match": 65}])
def test_its_limits(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        CopyDrafter(**options)
