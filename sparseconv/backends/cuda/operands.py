"""What a kernel relies on, checked before it is handed a pointer."""

import torch
from torch import Tensor

from ... import checks

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def require(holds: bool, complaint: str) -> None:
    if not holds:
        raise ValueError(complaint)


def checked(
    name: str, value: Tensor, like: Tensor, dtype: torch.dtype | None, *shape: int | None
) -> Tensor:
    """`value`, if it is on the device of `like` with this type and shape. None allows any."""
    sizes = value.shape
    fits = len(sizes) == len(shape) and dtype in (None, value.dtype) and value.device == like.device
    for size, wanted in zip(sizes, shape, strict=False):
        fits = fits and (size <= checks.MAX_ROWS if wanted is None else size == wanted)
    if not fits:
        raise ValueError(
            f"{name} has the wrong type, shape or device: {value.dtype} {list(sizes)} on "
            f"{value.device}"
        )
    return value.resolve_neg()


def plain(
    name: str, value: Tensor, like: Tensor, dtype: torch.dtype | None, *shape: int | None
) -> Tensor:
    """As `checked`, and contiguous."""
    return checked(name, value, like, dtype, *shape).contiguous()


def features_and_table(features: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    table = plain("table", table, features, torch.int32, None, None)
    return plain_features(features), table


def plain_features(features: Tensor) -> Tensor:
    require(features.dtype in _FLOATS, "features must be floating-point")
    return plain("features", features, features, None, None, None)
