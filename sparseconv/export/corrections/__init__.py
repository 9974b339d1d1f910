"""Definitions for those of torch's operators whose usual ONNX form differs from torch.

The *usual* form is the one in torch's exporter, as ONNX Runtime runs it. A definition takes the
operator's arguments, with a type as its ONNX number, or as -1 if there is none.
"""

from . import (
    activations,
    creation,
    elementwise,
    indexing,
    layers,
    reductions,
    resizing,
    scalars,
    sorting,
)
from .registry import CORRECTIONS

__all__ = [
    "CORRECTIONS",
    "activations",
    "creation",
    "elementwise",
    "indexing",
    "layers",
    "reductions",
    "resizing",
    "scalars",
    "sorting",
]
