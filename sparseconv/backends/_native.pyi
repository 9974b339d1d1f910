# Built from csrc/cpu/module.cpp, which checks each kernel's arguments itself.
from collections.abc import Callable
from typing import Any

simd_levels: list[str]
openmp: bool
large_bytes: int

def __getattr__(name: str) -> Callable[..., Any]: ...
