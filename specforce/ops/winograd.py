"""Winograd's minimal filtering along time, for a causal convolution with three taps.

F(T, 3) makes T frames from those T and the two before them. It takes T + 2 two-dimensional convolutions, where the
direct form takes 3T:

    planes = transforms.input @ frames      filters = transforms.filter @ taps
    products[i] = conv2d(planes[i], filters[i])
    result = transforms.output @ products
"""

from typing import NamedTuple

import torch
from torch import Tensor

TAPS = 3
HISTORY = TAPS - 1  # frames
Matrix = tuple[tuple[float, ...], ...]


class Transforms(NamedTuple):
    input: Matrix  # [T + 2, T + 2]
    filter: Matrix  # [T + 2, 3]. Its last row picks the newest tap as it is
    output: Matrix  # [T, T + 2]


def _transforms(*points: float) -> Transforms:
    """Build the transforms that evaluate polynomials at these points and at infinity.

    The rows of the input and filter transforms have unit norm, which keeps planes and products in float16's range.
    """
    planes = len(points) + 1

    def evaluation(terms: int) -> Tensor:
        rows = [[point**power for power in range(terms)] for point in points]
        at_infinity = [0] * (terms - 1) + [1]
        return torch.tensor([*rows, at_infinity], dtype=torch.float64, device="cpu")

    of_input = evaluation(planes).inverse().T
    of_filter = evaluation(TAPS)
    input_norms = of_input.norm(dim=1, keepdim=True)
    filter_norms = of_filter.norm(dim=1, keepdim=True)
    of_output = (evaluation(planes - HISTORY) * input_norms * filter_norms).T
    return Transforms(_matrix(of_input / input_norms), _matrix(of_filter / filter_norms), _matrix(of_output))


def _matrix(values: Tensor) -> Matrix:
    """Round off the inverse's noise, so that the kernel can skip the entries that are zero."""
    return tuple(tuple(row) for row in values.round(decimals=12).tolist())


# By the number of frames that are made. These points lose far less in float16 than the usual 0, ±1 and ±2.
TRANSFORMS = {2: _transforms(0, 1, -1), 4: _transforms(0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)}
