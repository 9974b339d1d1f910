"""From points to distinct sites."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .... import checks, ops
from ....checks import Array, PerAxis
from ..sites import floored, whole


def sparse_quantize(
    coordinates: Array,
    features: Array | None = None,
    labels: Array | None = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: Any = None,
    device: torch.device | str = "cpu",
) -> Any:
    """Keeps the first point in each cell, `floor(coordinates / quantization_size)`.

    Returns:
        The cells; then, of those given or asked for, their features, their labels (`ignore_label`
        where their points disagree), the kept rows, and each point's cell. As in the original,
        labels make the results NumPy arrays if `coordinates` is one, and switch off
        `return_maps_only`. Features keep their own kind.
    """
    points = checks.tensor("coordinates", coordinates, "N", "D")
    for name, values in ("features", features), ("labels", labels):
        if values is not None and len(values) != len(points):
            raise ValueError(f"{name} has {len(values)} rows but coordinates has {len(points)}")
    cells = whole(_scaled(coordinates, quantization_size)).to(device)
    has_room = cells.shape[1] <= checks.MAX_DIMENSIONS  # Otherwise the first must be the sample.
    first, inverse = unique_coordinate_map(torch.nn.functional.pad(cells, (int(has_room), 0)))
    if return_maps_only and labels is None:
        return (first, inverse) if return_inverse else first

    results: list[Any] = [cells[first].int()]
    if labels is not None:
        given = checks.tensor("labels", labels, "N").to(device, torch.int32)
        agreed = given[first]
        results.append(agreed.index_fill(0, inverse[agreed[inverse] != given], ignore_label))
    results += [first] * bool(return_index) + [inverse] * bool(return_inverse)
    if labels is not None and isinstance(coordinates, np.ndarray):
        results = [result.numpy(force=True) for result in results]
    if features is not None:
        is_tensor = isinstance(features, Tensor)
        results.insert(
            1, features[first.to(features.device) if is_tensor else first.numpy(force=True)]
        )
    return tuple(results) if len(results) > 1 else results[0]


def unique_coordinate_map(coordinates: Tensor, tensor_stride: PerAxis = 1) -> tuple[Tensor, Tensor]:
    """The first row on each site, and each row's site. The stride has no effect."""
    return ops.distinct(floored(checks.tensor("coordinates", coordinates))[0])


def fnv_hash_vec(arr: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """The 64-bit FNV-1 hash of each row, taking a column at a time."""
    hashes = np.full(len(arr), 0xCBF29CE484222325, np.uint64)
    for column in arr.astype(np.int64).view(np.uint64).T:
        hashes = hashes * np.uint64(0x100000001B3) ^ column
    return hashes


def ravel_hash_vec(arr: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Each row's flat index in the rows' bounding box, the last axis fastest, modulo 2^64."""
    index = np.zeros(len(arr), np.uint64)
    for column in (arr - arr.min(0)).astype(np.uint64).T:
        index = index * (column.max() + np.uint64(1)) + column
    return index


def _scaled(coordinates: Any, size: Any) -> Tensor:
    """Divided in the library and type that they come in, which decides the cell on a border."""
    if size is None:
        return checks.tensor("coordinates", coordinates)
    sizes = [float(s) for s in checks.each_axis("quantization_size", size, coordinates.shape[1])]
    if not all(edge > 0 for edge in sizes):
        raise ValueError(f"quantization_size must be positive, but is {size}")
    if np.isscalar(size):
        scaled = coordinates if size == 1 else coordinates / size
    elif isinstance(coordinates, Tensor):
        scaled = coordinates / torch.tensor(sizes, device=coordinates.device)
    else:
        scaled = coordinates / np.asarray(size)
    return checks.tensor("coordinates", scaled)
