"""Point-cloud files."""

from .cloud import PointCloud
from .las import read

__all__ = ["PointCloud", "read"]
