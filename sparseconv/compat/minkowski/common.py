"""The original's small helpers, which models that define layers of their own import."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import checks

StrideType = int | Sequence[int] | np.ndarray[Any, Any] | Tensor


def convert_to_int_list(arg: StrideType, dimension: int) -> list[int]:
    return [int(each) for each in checks.each_axis("arg", arg, dimension)]


def convert_to_int_tensor(arg: StrideType, dimension: int) -> Tensor:
    return torch.tensor(convert_to_int_list(arg, dimension), dtype=torch.int32)


def is_cuda_available() -> bool:
    """Whether its layers can run on a GPU here."""
    return torch.cuda.is_available()
