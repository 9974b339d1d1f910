"""Preparing data and weights."""

from typing import NoReturn

from .collation import SparseCollation, batch_sparse_collate, batched_coordinates, sparse_collate
from .init import kaiming_normal_
from .quantization import fnv_hash_vec, ravel_hash_vec, sparse_quantize, unique_coordinate_map

__all__ = [
    "SparseCollation",
    "batch_sparse_collate",
    "batched_coordinates",
    "fnv_hash_vec",
    "kaiming_normal_",
    "ravel_hash_vec",
    "sparse_collate",
    "sparse_quantize",
    "unique_coordinate_map",
]


def __getattr__(name: str) -> NoReturn:
    if name in ("get_coords_map", "summary"):
        raise AttributeError(
            f"MinkowskiEngine.utils.{name} is not supported by sparseconv's drop-in"
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
