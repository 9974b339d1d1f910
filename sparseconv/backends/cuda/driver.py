"""Launches the kernels of csrc/cuda through the CUDA driver."""

import array
import functools
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from . import compiler, device

_BLOCK = 256  # Threads. 2^31 - 1 blocks of them are more items than any memory holds.
_LEGACY_STREAM = 1  # What torch means by 0. To the bindings, 0 depends on the environment.
_SUCCESS = driver.CUresult.CUDA_SUCCESS


def launch(name: str, dimensions: int, items: int, first: Tensor, *others: Tensor | int) -> None:
    """Runs a thread for each item, on the current stream of the first argument's device."""
    if items == 0:  # The driver refuses an empty grid.
        return
    index = first.get_device()
    values = [a if isinstance(a, int) else a.data_ptr() for a in (items, first, *others)]
    # The driver takes an array of the parameters' addresses. One array has the values and those.
    count = len(values)
    memory = array.array("q", values * 2)
    start = memory.buffer_info()[0]
    memory[count:] = array.array("q", range(start, start + 8 * count, 8))
    shape = -(-items // _BLOCK), 1, 1, _BLOCK, 1, 1
    stream = device.current_stream(index) or _LEGACY_STREAM
    # A context is current per thread. torch has usually set this one, but a new thread has none.
    context = _context(index)
    is_current = int(_call(driver.cuCtxGetCurrent)) == context
    if not is_current:
        _call(driver.cuCtxPushCurrent, context)
    try:
        function = _function(index, dimensions, name)
        _call(driver.cuLaunchKernel, function, *shape, 0, stream, start + 8 * count, 0)
    finally:
        if not is_current:
            _call(driver.cuCtxPopCurrent)


@functools.cache
def _context(index: int) -> int:
    """The primary context, in which torch's memory and streams live."""
    _call(driver.cuInit, 0)
    return int(_call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, index)))


@functools.cache
def _module(index: int, dimensions: int) -> Any:
    architecture = int(device.describe(index).architecture.removeprefix("sm_"))
    version = _call(driver.cuDriverGetVersion)  # 12080 is 12.8.
    code = compiler.image(architecture, dimensions, (version // 1000, version % 1000 // 10))
    return _call(driver.cuModuleLoadData, code)


@functools.cache
def _function(index: int, dimensions: int, name: str) -> Any:
    return _call(driver.cuModuleGetFunction, _module(index, dimensions), name.encode())


def _call(function: Any, *arguments: Any) -> Any:
    result = function(*arguments)
    if result[0] != _SUCCESS:
        full = result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        message = f"{function.__name__} failed with {result[0].name}"
        raise torch.OutOfMemoryError(message) if full else RuntimeError(message)
    return result[-1]
