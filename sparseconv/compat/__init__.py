"""Other libraries' interfaces and formats."""

import importlib
import sys
import warnings
from types import ModuleType

from .. import checks
from . import caffe, kaldi, torch7

__all__ = ["caffe", "install", "kaldi", "torch7"]

_DROP_INS = {"spconv": "spconv", "sparseconvnet": "sparseconvnet", "MinkowskiEngine": "minkowski"}
_installed: set[str] = set()


def install(*libraries: str) -> None:
    """Makes `import spconv`, `sparseconvnet` and `MinkowskiEngine` give the drop-in layers.

    Name some of the three to replace only those. One that is already imported stays, with a
    warning, since objects of the real library and of its drop-in cannot be mixed.
    """
    for library in libraries:
        checks.one_of("a library", library, list(_DROP_INS))
    for library in libraries or _DROP_INS:
        if sys.modules.get(library) is None:
            sys.modules.update(__getattr__(_DROP_INS[library]).import_names())
            _installed.add(library)
        elif library not in _installed:
            warnings.warn(
                f"the real {library} is already imported, so it stays in use; call "
                "sparseconv.compat.install() before anything imports it",
                RuntimeWarning,
                stacklevel=2,
            )


def __getattr__(name: str) -> ModuleType:
    if name not in _DROP_INS.values():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f".{name}", __name__)
