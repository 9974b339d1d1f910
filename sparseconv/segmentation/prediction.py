"""Labelling a cloud, a tile at a time."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..functional import voxelize
from ..io import PointCloud
from .model import Segmenter
from .scene import Scene

TILE_VOXELS = 384  # the side of a tile
MARGIN_VOXELS = 48  # the context that the network sees around it
BATCH_POINTS = 100_000  # Thin tiles go through the network together, up to about this many points.


@torch.inference_mode()
def predict(model: Segmenter, cloud: PointCloud) -> NDArray[np.int64]:
    """Each point's position among the model's classes."""
    labels = torch.empty(len(cloud.points), dtype=torch.int64)
    if len(labels) == 0:
        return labels.numpy()
    scene = Scene(cloud, model.voxel_size)
    for tiles in _batches(scene):
        rows, own = (torch.cat(parts) for parts in zip(*tiles, strict=True))
        samples = torch.repeat_interleave(torch.tensor([len(tile[0]) for tile in tiles]))
        scores = model(scene.points[rows], scene.features[rows], samples)
        labels[scene.order[rows[own]]] = scores[own].argmax(1)
    return labels.numpy()


def _batches(scene: Scene) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Lists of tiles, each as its rows, margin included, and a mask of those that are its own."""
    tiles, tile_of = voxelize(scene.points[:, :2], scene.features[:, :1], TILE_VOXELS)
    batch, size = [], 0
    for tile, corner in enumerate(tiles.coords[:, 1:].double() * TILE_VOXELS):
        low, high = corner - MARGIN_VOXELS, corner + TILE_VOXELS + MARGIN_VOXELS
        rows = scene.rows_within(low.tolist(), high.tolist())
        batch.append((rows, tile_of[rows] == tile))
        size += len(rows)
        if size >= BATCH_POINTS or tile == len(tiles.coords) - 1:
            yield batch
            batch, size = [], 0
