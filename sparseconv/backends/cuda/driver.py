"""Launches the kernels of csrc/cuda through the CUDA driver."""

import ctypes
import functools
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from ...torch_private import current_cuda_stream
from . import compiler

_BLOCK = 256  # Threads. 2^31 - 1 blocks of them are more items than any memory holds.
_LEGACY_STREAM = 1  # What torch means by 0. To the bindings, 0 depends on the environment.


def launch(name: str, dimensions: int, items: int, *arguments: Tensor | int) -> None:
    """Runs a thread for each item, on the current stream of the first argument's device."""
    if items == 0:  # The driver refuses an empty grid.
        return
    device = arguments[0].device  # type: ignore[union-attr]
    values = items, *(a.data_ptr() if isinstance(a, Tensor) else int(a) for a in arguments)
    parameters = values, (ctypes.c_longlong,) * len(values)
    shape = -(-items // _BLOCK), 1, 1, _BLOCK, 1, 1
    stream = current_stream(device) or _LEGACY_STREAM
    # A context is current per thread, and a new thread has none. The caller's is put back.
    _call(driver.cuCtxPushCurrent, _context(device))
    try:
        function = _function(device, dimensions, name)
        _call(driver.cuLaunchKernel, function, *shape, 0, stream, parameters, 0)
    finally:
        _call(driver.cuCtxPopCurrent)


def constants(values: list[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A few numbers on the device, ready in the current stream's order, with no wait."""
    return _upload(tuple(values), dtype, device, current_stream(device))


def current_stream(device: torch.device) -> int:
    # What Triton and Inductor call. `torch.cuda.current_stream` builds an object each time.
    return current_cuda_stream(device.index)


def identify(device: torch.device) -> tuple[int, int]:
    """The driver's number for a device, and its architecture."""
    major, minor = torch.cuda.get_device_capability(device)
    return device.index, 10 * major + minor


@functools.lru_cache(maxsize=256)
def _upload(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device, _: int) -> Tensor:
    pinned = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return pinned.to(device, non_blocking=True)


@functools.cache
def _context(device: torch.device) -> Any:
    """The primary context, in which torch's memory and streams live."""
    _call(driver.cuInit, 0)
    return _call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, identify(device)[0]))


@functools.cache
def _module(device: torch.device, dimensions: int) -> Any:
    return _call(driver.cuModuleLoadData, compiler.image(identify(device)[1], dimensions))


@functools.cache
def _function(device: torch.device, dimensions: int, name: str) -> Any:
    return _call(driver.cuModuleGetFunction, _module(device, dimensions), name.encode())


def _call(function: Any, *arguments: Any) -> Any:
    result = function(*arguments)
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        full = result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        message = f"{function.__name__} failed with {result[0].name}"
        raise torch.OutOfMemoryError(message) if full else RuntimeError(message)
    return result[-1]
