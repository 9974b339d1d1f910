"""The primitives, with one name and signature in every backend. `reference` defines them."""

import functools
import importlib.util
import warnings

import torch

from . import cpu, reference
from .passes import TrainingBackend


@functools.cache
def for_device(device: torch.device) -> TrainingBackend:
    return _for_type(device.type)


def uses_cpu_backend(device: torch.device) -> bool:
    """Whether the CPU backend serves this device, so that the kernels of `cpu_groups` may too."""
    return device.type == "cpu" and for_device(device) is cpu


@functools.cache
def _for_type(device_type: str) -> TrainingBackend:
    if device_type == "cpu":
        return cpu
    is_gpu = device_type == "cuda"  # torch calls AMD's GPUs that too.
    if is_gpu and importlib.util.find_spec("triton"):
        from . import cuda  # Importing it loads Triton.

        return cuda
    warnings.warn(
        f"sparseconv has no kernels for this {device_type} device{' without Triton' * is_gpu} "
        "and will use its plain-torch reference there, which is slow",
        stacklevel=3,
    )
    return reference
