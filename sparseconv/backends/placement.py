"""All that the code above the backends may ask about where a tensor is."""

import torch
from torch import Tensor

from . import cpu


def on_host(tensor: Tensor) -> bool:
    """Whether its values can be read at once. Elsewhere, reading them waits for the device."""
    return tensor.is_cpu


def gains_by_bfloat16(device: torch.device) -> bool:
    """Whether it multiplies bfloat16 sooner than float32."""
    if device.type == "cpu":
        return bool(cpu.narrow_instruction("bfloat16"))
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def takes_words(features: Tensor, precision: str) -> bool:
    """Whether a layer of this lower precision might take them already rounded."""
    is_eager = not torch.compiler.is_compiling()
    return is_eager and features.is_cpu and bool(cpu.narrow_instruction(precision))


def is_capturing(tensor: Tensor) -> bool:
    """Whether work on it is being recorded in a CUDA graph, and so has no result yet."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
