"""Fast sparse convolutional networks for PyTorch."""

from . import compat, functional, io, models, nn
from . import migrations as _migrations  # noqa: F401
from . import protocols as _protocols  # noqa: F401
from .export import export_onnx
from .functional import add, batch, cat, collate, voxelize
from .metadata import Metadata
from .nn.fusing import fuse
from .plan import RulebookPlan
from .tensor import SparseTensor

__version__ = "0.1.0"

__all__ = [
    "Metadata",
    "RulebookPlan",
    "SparseTensor",
    "add",
    "batch",
    "cat",
    "collate",
    "compat",
    "export_onnx",
    "functional",
    "fuse",
    "io",
    "models",
    "nn",
    "voxelize",
]
