"""Fast sparse convolutional networks for PyTorch."""

from . import compat, functional, io, models, nn
from . import migrations as _migrations  # noqa: F401
from . import protocols as _protocols  # noqa: F401
from .export import export_onnx
from .functional import add, batch, cat, collate, voxelize
from .fusion.explaining import explain
from .fusion.fusing import fuse
from .fusion.tracing.compiling import compile
from .metadata import Metadata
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
    "compile",
    "explain",
    "export_onnx",
    "functional",
    "fuse",
    "io",
    "models",
    "nn",
    "voxelize",
]
