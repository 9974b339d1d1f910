"""The primitives, with one name and signature in every backend. `reference` defines them."""

import functools
import importlib
import warnings
from types import ModuleType

import torch

from . import cpu, reference


def for_device(device: torch.device) -> ModuleType:
    return cpu if device == cpu.DEVICE else _for_type(device.type)  # The first is quicker to ask.


@functools.cache
def _for_type(device_type: str) -> ModuleType:
    if device_type == "cpu":
        return cpu
    if device_type == "cuda" and torch.version.hip is None:  # torch calls AMD's GPUs cuda too.
        return importlib.import_module(".cuda", __name__)
    warnings.warn(
        f"sparseconv has no kernels for this {device_type} device and will use its plain-torch "
        "reference there, which is slow",
        stacklevel=2,
    )
    return reference
