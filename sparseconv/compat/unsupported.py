"""Errors that name what a drop-in leaves out."""

from collections.abc import Callable
from typing import Any, NoReturn

_REST = "is not supported by sparseconv's drop-in"


def leaving_out(owner: str, *names: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`. It raises `AttributeError`, so that probes for a name work."""

    def missing(name: str) -> NoReturn:
        if name in names:
            raise AttributeError(f"{owner}.{name} {_REST}; see docs/migration.md")
        raise AttributeError(f"{owner} has no attribute {name!r}")

    return missing


def left_out(name: str) -> Callable[..., NoReturn]:
    """A method that only says so."""

    def method(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(f"{name} {_REST}; see docs/migration.md")

    return method


def refuse(**arguments: object) -> None:
    """Raises for the first of these that is switched on."""
    for name, value in arguments.items():
        if value:
            raise NotImplementedError(f"{name}={value!r} {_REST}; leave it out")
