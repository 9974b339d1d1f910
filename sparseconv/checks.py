"""The library's limits, and the argument checks that several modules share."""

import operator
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

MAX_DIMENSIONS = 6
MAX_COORDINATE = 2**30
MAX_ROWS = 2**31 - 1
MAX_TAPS = 2**17
SITE_OUT_OF_RANGE = (
    "this layer would make a site beyond the limit of 2^30 either way; "
    "move the sites nearer to zero"
)
FLOAT_TYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

PerAxis = int | Sequence[int]
Array = Tensor | np.ndarray[Any, Any]


def integer(name: str, value: Any, least: int = 1, most: int = MAX_COORDINATE) -> int:
    if not isinstance(value, (int, torch.SymInt, np.integer, Tensor)) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, but is {value!r}")
    number: Any = value if isinstance(value, (int, torch.SymInt)) else operator.index(value)
    if not least <= number <= most:
        raise ValueError(f"{name} must be from {least} to {most}, but is {value}")
    return number


def each_axis(name: str, value: Any, dimensions: int) -> list[Any]:
    """One value per axis, from as many values or from one for all."""
    if isinstance(value, (Tensor, np.ndarray)):
        value = value.tolist()
    if not isinstance(value, Iterable) or isinstance(value, str):
        return [value] * dimensions
    values = list(value)
    if len(values) != dimensions:
        raise ValueError(f"{name} must be one number or {dimensions}, one per axis, but is {value}")
    return values


def integers(
    name: str, value: PerAxis, dimensions: int, least: int = 1, most: int = MAX_COORDINATE
) -> tuple[int, ...]:
    return tuple(integer(name, item, least, most) for item in each_axis(name, value, dimensions))


def one_of(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, but is {value!r}")


def tensor(name: str, value: Array, *axes: str) -> Tensor:
    """`value` as a tensor with the named axes, or with any if none is named."""
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(np.require(value, requirements=["C", "W"]))
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor or NumPy array, not {type(value).__name__}")
    if axes and value.ndim != len(axes):
        raise ValueError(f"{name} must be [{', '.join(axes)}], but has shape {list(value.shape)}")
    return value


def floating(name: str, value: Tensor) -> None:
    if value.dtype not in FLOAT_TYPES:
        raise TypeError(
            f"{name} must be float32, float64, bfloat16 or float16, but is {value.dtype}; "
            "convert it with .float()"
        )


def widened(values: Tensor) -> Tensor:
    """In the type that sums are kept in: at least float32."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def integral(name: str, value: Tensor, remedy: str = "convert it with .long()") -> None:
    if value.dtype.is_floating_point or value.dtype.is_complex or value.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, but is {value.dtype}; {remedy}")


def same_device(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.device != other.device:
        raise ValueError(
            f"{name} is on {value.device} but {other_name} is on {other.device}; "
            "move them to one device with .to()"
        )


def differ(count: int, other: int) -> bool:
    """A graph that is being compiled may know the two only when it runs, and checks them then."""
    if torch.compiler.is_compiling():
        torch._check(count == other)
        return False
    return count != other


def same_rows(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    same_device(name, value, other_name, other)
    rows, other_rows = value.shape[0], other.shape[0]
    if differ(rows, other_rows):
        raise ValueError(
            f"{name} has {rows} rows but {other_name} has {other_rows}; "
            "they must have one each per site or point"
        )


def fits_in_memory(what: str, size: int, remedy: str, device: torch.device | None = None) -> None:
    """Refuses `size` bytes that the machine does not have, which might else end the process.

    Devices other than the CPU refuse for themselves.
    """
    if (device is None or device.type == "cpu") and size > _MEMORY:
        raise ValueError(
            f"{what} would take {size / 2**30:,.1f} GiB, and this machine has "
            f"{_MEMORY / 2**30:,.1f} GiB; {remedy}"
        )
