"""What the profiler's dispatch modes need to know about one operator call."""

from typing import Any

import torch
from torch import Tensor

INDEX_DTYPES = (torch.bool, torch.int32, torch.int64)  # of masks, lengths and indices
ALLOCATORS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in an argument, a result, or a list of those."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in tensors_in(part)]
    return []


def named_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by their names in the operator's schema."""
    names = [argument.name for argument in operator._schema.arguments]
    return dict(zip(names, args, strict=False)) | kwargs


def new_tensors(result: Any, inputs: list[Tensor]) -> list[Tensor]:
    """Return the tensors of a result that are not views of the inputs."""
    storages = {tensor.untyped_storage()._cdata for tensor in inputs}
    return [tensor for tensor in tensors_in(result) if tensor.untyped_storage()._cdata not in storages]


def touches_no_values(operator: Any) -> bool:
    """Whether the operator only allocates a tensor, or only changes one's shape in place."""
    return operator._opname in ALLOCATORS or torch.Tag.inplace_view in operator.tags
