"""Labelling a cloud, a tile at a time."""

import numpy as np
import torch
from numpy.typing import NDArray

from ..functional import voxelize
from ..io import PointCloud
from .model import Segmenter
from .scene import Scene

TILE_VOXELS = 384  # the side of a tile
MARGIN_VOXELS = 48  # the context that the network sees around it


@torch.inference_mode()
def predict(model: Segmenter, cloud: PointCloud) -> NDArray[np.int64]:
    """Each point's position among the model's classes."""
    labels = torch.empty(len(cloud.points), dtype=torch.int64)
    if len(labels) == 0:
        return labels.numpy()
    scene = Scene(cloud, model.voxel_size)
    tiles, tile_of = voxelize(scene.points[:, :2], scene.features[:, :1], TILE_VOXELS)
    for tile, corner in enumerate(tiles.coords[:, 1:].double() * TILE_VOXELS):
        low, high = corner - MARGIN_VOXELS, corner + TILE_VOXELS + MARGIN_VOXELS
        rows = scene.rows_within(low.tolist(), high.tolist())
        own = tile_of[rows] == tile
        scores = model(scene.points[rows], scene.features[rows])
        labels[scene.order[rows[own]]] = scores[own].argmax(1)
    return labels.numpy()
