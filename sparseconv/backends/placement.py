"""All that the code above the backends may ask about where a tensor is."""

import torch
from torch import Tensor


def on_host(tensor: Tensor) -> bool:
    """Whether its values can be read at once. Elsewhere, reading them waits for the device."""
    return tensor.is_cpu


def is_capturing(tensor: Tensor) -> bool:
    """Whether work on it is being recorded in a CUDA graph, and so has no result yet."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
