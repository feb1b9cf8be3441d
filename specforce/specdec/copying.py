"""The drafter that needs no training: it copies from the source, and from the output so far."""

from collections import ChainMap
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass

from torch import Tensor

from ..ops.checks import check_int
from ..ops.verify import MAX_DRAFT
from .drafter import Source

MAX_MATCH = 64
Followers = MutableMapping[tuple[int, ...], int]  # the token after the first occurrence of each run of tokens


@dataclass(frozen=True)
class CopyDrafter:
    """Propose what followed the last few tokens in the source, or else in the output so far. The longest match wins.

    k:      the most tokens in a draft
    match:  the most tokens that are compared
    """

    k: int = 24
    match: int = 4

    def __post_init__(self) -> None:
        if check_int("k", self.k, 1) > MAX_DRAFT or check_int("match", self.match, 1) > MAX_MATCH:
            raise ValueError(f"k must be at most {MAX_DRAFT}, and match {MAX_MATCH}; got {self.k} and {self.match}")

    def start(self, source: Source) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """Index a batch's sources, and return the function that proposes drafts for it, as `generate` describes."""
        texts = [_Text(ids[mask].tolist(), self.match) for ids, mask in zip(source.ids, source.mask, strict=True)]

        def propose(rows: Tensor, prefix: Tensor, lengths: Tensor) -> Tensor:
            outputs = zip(rows.tolist(), prefix.tolist(), lengths.tolist(), strict=True)
            drafts = [texts[row].draft(tokens[:length], self.k) for row, tokens, length in outputs]
            return prefix.new_tensor([draft + [-1] * (self.k - len(draft)) for draft in drafts])

        return propose


class _Text:
    """One sequence's source and output, indexed on the host."""

    def __init__(self, source: list[int], match: int) -> None:
        self.match = match
        self.followers: Followers = {}
        self.indexed = 0  # how many of the output's tokens are indexed
        for position in range(len(source)):
            self._index(self.followers, source, position)

    def draft(self, output: list[int], k: int) -> list[int]:
        """Return up to `k` tokens. Each is what a draft that began at its position would begin with."""
        for position in range(self.indexed, len(output)):
            self._index(self.followers, output, position)
        self.indexed = len(output)

        tokens = list(output)
        followers = ChainMap({}, self.followers)  # what the draft adds is forgotten with it
        for position in range(len(output), len(output) + k):
            found = next((run for run in self._runs_before(tokens, position) if run in followers), None)
            if found is None:
                break
            tokens.append(followers[found])
            self._index(followers, tokens, position)
        return tokens[len(output) :]

    def _index(self, followers: Followers, tokens: list[int], position: int) -> None:
        for run in self._runs_before(tokens, position):
            followers.setdefault(run, tokens[position])

    def _runs_before(self, tokens: list[int], position: int) -> Iterator[tuple[int, ...]]:
        """Yield the runs of up to `match` tokens that end before `position`, the longest first."""
        for start in range(max(position - self.match, 0), position):
            yield tuple(tokens[start:position])
