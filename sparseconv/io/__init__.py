"""Point-cloud files."""

from .cloud import PointCloud
from .formats import write
from .open3d import from_open3d, to_open3d
from .source import read

__all__ = ["PointCloud", "from_open3d", "read", "to_open3d", "write"]
