"""Errors for the parts of spconv that are left out."""

from collections.abc import Callable
from typing import NoReturn


def leaving_out(module: str, *names: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`. It raises `AttributeError`, so that probes for a name work."""

    def missing(name: str) -> NoReturn:
        if name in names:
            raise AttributeError(f"{module}.{name} is not supported by sparseconv.compat.spconv")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return missing


def refuse(**arguments: object) -> None:
    """Raises for the first of these that is switched on."""
    for name, value in arguments.items():
        if value:
            raise NotImplementedError(
                f"{name}={value!r} is not supported by sparseconv.compat.spconv; leave it out"
            )
