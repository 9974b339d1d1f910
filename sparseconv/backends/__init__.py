"""The primitives, with one name and signature in every backend. `reference` defines them."""

import functools
import warnings
from types import ModuleType

import torch

from . import cpu, reference


def for_device(device: torch.device) -> ModuleType:
    return cpu if device.type == "cpu" else _fallback(device.type)


@functools.cache
def _fallback(device_type: str) -> ModuleType:
    warnings.warn(
        f"sparseconv has no kernels for {device_type} devices and will use its plain-torch "
        "reference there, which is slow",
        stacklevel=2,
    )
    return reference
