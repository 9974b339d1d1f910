"""Initialising kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from .... import checks


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: Any = "leaky_relu"
) -> Tensor:
    """As torch's, for a [taps, in, out] kernel. As in the original, a matrix is [out, in]."""
    checks.one_of("mode", mode.lower(), ("fan_in", "fan_out"))
    if checks.integer("the number of the tensor's axes", tensor.ndim, 2) == 2:
        fan_out, fan_in = tensor.shape
    else:
        fan_in, fan_out = (len(tensor) * channels for channels in tensor.shape[1:3])
    fan = fan_in if mode.lower() == "fan_in" else fan_out
    gain = torch.nn.init.calculate_gain(nonlinearity, a)
    return torch.nn.init.normal_(tensor, std=gain / math.sqrt(fan))
