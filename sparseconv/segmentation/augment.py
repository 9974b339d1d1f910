"""Random changes to float64 [N, 3] points, with z upward. Each returns new points."""

import math

import numpy as np
import torch
from torch import Tensor

__all__ = ["elastic", "jitter", "paste", "turn"]


def turn(points: Tensor, random: np.random.Generator, scale: float = 0.0) -> Tensor:
    """Turns them about z and mirrors them half the time. Size, then height, vary by ± `scale`."""
    matrix = rotation(random.uniform(0, 2 * math.pi))
    matrix[1] *= random.choice([-1, 1])
    matrix[2] *= random.uniform(1 - scale, 1 + scale)
    return points @ (matrix * random.uniform(1 - scale, 1 + scale)).to(points)


def jitter(points: Tensor, random: np.random.Generator, deviation: float) -> Tensor:
    """Moves each point on its own."""
    return points + deviation * torch.from_numpy(random.standard_normal(points.shape)).to(points)


def elastic(points: Tensor, random: np.random.Generator, deviation: float, span: float) -> Tensor:
    """Bends space smoothly: points within about `span` of each other move alike."""
    from scipy import ndimage

    if len(points) == 0:
        return points.clone()
    # The field repeats, so a distant outlier costs nothing.
    field = ndimage.gaussian_filter(
        random.standard_normal((3, 12, 12, 12)), (0, 1, 1, 1), mode="wrap"
    )
    field *= deviation / field.std()
    places = (points.T / span).numpy(force=True)
    moves = [ndimage.map_coordinates(part, places, order=1, mode="grid-wrap") for part in field]
    return points + torch.from_numpy(np.stack(moves, 1)).to(points)


def paste(
    points: Tensor, patch: Tensor, random: np.random.Generator, radius: float
) -> tuple[Tensor, Tensor]:
    """Mixes scenes: `patch`, a disc around the z axis, takes the place of a disc of `points`.

    Returns the rows of `points` that stay, and the patch, standing where they stood.
    """
    centre = points[random.integers(len(points))]
    covered = (points[:, :2] - centre[:2]).square().sum(1) <= radius**2
    lift = points[covered, 2].min() - patch[:, 2].min()
    return (~covered).nonzero()[:, 0], patch + torch.stack([centre[0], centre[1], lift])


def rotation(angle: float) -> Tensor:
    cos, sin = math.cos(angle), math.sin(angle)
    return torch.tensor([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]], dtype=torch.float64)
