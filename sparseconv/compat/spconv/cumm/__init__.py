"""Stands for `cumm`, which users of spconv's voxel generators import for its arrays."""

from . import tensorview

__all__ = ["tensorview"]
