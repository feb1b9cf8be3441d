"""How much of a proposal the target sees, and which of its tokens are kept."""

from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial
from time import perf_counter

import torch
from torch import Tensor

from .. import ops

LENGTHS = (0, 1, 2, 3, 5, 7, 11, 15, 23, 31, 63, 127, 255)  # few, so that each is soon measured
TIMINGS = 4  # kept for each length. Other work on the machine only adds time, so the least of them counts
UNTRIED_COST = 0.1  # the cost assumed for each token beyond a measured length, as a share of a pass without a draft
LONG_STREAK = 3  # longer streaks share its record
MEMORY = 0.85  # what is left of a record's weight after each new token
LEAST_CHANCE = 0.2  # a token that is less likely to be kept is not drafted, however cheap it seems


class DraftLength:
    """A chooser of the draft length with the most expected tokens a second, for one call of `generate`.

    A drafter that has just been right tends to be right again, so its record is kept by streak: the number of tokens
    in a row that it has foreseen. A proposal counts whether or not it was sent to the target, so the record stays
    current, at no cost, while the length is 0.
    """

    def __init__(self) -> None:
        self._seconds: dict[int, deque[float]] = defaultdict(partial(deque, maxlen=TIMINGS))
        self._streak = 0
        self._right = [0.5, 1.0, 1.25, 1.5]  # by streak, out of `_tried`: a weak first guess
        self._tried = [2.0] * (LONG_STREAK + 1)

    def choose(self, available: int) -> int:
        """Return the best length up to `available`. That is 0 until a pass without a draft has been timed."""
        if 0 not in self._seconds:
            return 0
        expected = self._expected_tokens(available)
        lengths = [length for length in LENGTHS if length < len(expected)]
        return max(lengths, key=lambda length: expected[length] / self._cost(length))

    def record_time(self, length: int, seconds: float) -> None:
        self._seconds[length].append(seconds)

    def record_token(self, is_foreseen: bool) -> None:
        """Record whether a proposed token was right. Call this for each one up to the drafter's first mistake."""
        streak = self._streak
        self._right[streak] = MEMORY * self._right[streak] + is_foreseen
        self._tried[streak] = MEMORY * self._tried[streak] + 1
        self._streak = min(streak + 1, LONG_STREAK) if is_foreseen else 0

    def _expected_tokens(self, available: int) -> list[float]:
        """Return the tokens that a round is expected to add, for each length from 0 that is worth drafting."""
        expected = [1.0]
        chance = 1.0
        for position in range(available):
            streak = min(self._streak + position, LONG_STREAK)
            chance *= self._right[streak] / self._tried[streak]
            if chance < LEAST_CHANCE:
                break
            expected.append(expected[-1] + chance)
        return expected

    def _cost(self, length: int) -> float:
        """Estimate a pass's seconds at this length. A CPU's costs rise in steps and can fall, so no curve is fitted."""
        if length in self._seconds:
            return min(self._seconds[length])
        below = max(timed for timed in self._seconds if timed < length)
        return self._cost(below) + UNTRIED_COST * (length - below) * self._cost(0)


@dataclass
class WholeDrafts:
    """Verify all that the drafter proposes. Each sequence keeps what passes."""

    beta: int
    tau: float
    backend: str

    def draft_length(self, proposal: Tensor, room: int) -> int:
        """Return how many tokens of the proposal [b, K] go into the pass, which has space for `room`."""
        return min(_leading((proposal >= 0).any(0)), room)

    def verify(self, logits: Tensor, proposal: Tensor) -> tuple[Tensor, Tensor]:
        """Verify with the pass's logits [b, k + 1, V].

        Return tokens [b, k + 1], and each sequence's last good place.
        """
        draft = proposal[:, : logits.shape[1] - 1]
        kept, following = ops.spec_verify(logits, draft, self.beta, self.tau, backend=self.backend)
        new = torch.cat([draft, following[:, None]], 1).scatter(1, kept[:, None], following[:, None])
        return new, kept


class AdaptiveDrafts(WholeDrafts):
    """Verify only what is likely to save time. Sequences advance together, since uneven ones widen later passes."""

    def __init__(self, beta: int, tau: float, backend: str) -> None:
        super().__init__(beta, tau, backend)
        self.chooser = DraftLength()
        self._is_first_pass = True  # it also projects the source's keys, so its time tells nothing
        self._began = 0.0

    def draft_length(self, proposal: Tensor, room: int) -> int:
        proposed = _leading((proposal >= 0).all(0))
        if self.beta > 1:
            room = min(room, proposal.shape[1] - 1)  # one token stays for the rule after the draft
        length = self.chooser.choose(min(proposed, room))
        self._began = perf_counter()
        return length

    def verify(self, logits: Tensor, proposal: Tensor) -> tuple[Tensor, Tensor]:
        k = logits.shape[1] - 1
        new, kept = super().verify(logits, proposal)
        if self.beta > 1 and k < proposal.shape[1]:
            # The token after the draft gets the same lenient rule, so that the output does not depend on timings.
            new[:, k] = super().verify(logits[:, k:].expand(-1, 2, -1), proposal[:, k : k + 1])[0][:, 0]
        kept = kept.min()
        judged = proposal[:, : int(kept) + 1]  # its true tokens are now known
        is_foreseen = (judged == new[:, : judged.shape[1]]).all(0)
        for outcome in is_foreseen[(judged >= 0).all(0)].tolist():
            self.chooser.record_token(outcome)
        if not self._is_first_pass:
            self.chooser.record_time(k, perf_counter() - self._began)
        self._is_first_pass = False
        return new, kept.expand(len(new))


def _leading(flags: Tensor) -> int:
    """Return how many flags are true before the first that is not."""
    return int(flags.cumprod(0).sum())
