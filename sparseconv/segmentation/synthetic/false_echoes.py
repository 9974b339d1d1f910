"""Simulated false echoes: single outliers, multipath clusters under the ground, and haze."""

import numpy as np
from numpy.typing import NDArray

from ..classes import HIGH_NOISE, LOW_NOISE
from .shapes import Floats
from .terrain import Terrain, log_uniform

_LEAST_DEPTH = 0.7  # under the ground. A shallower echo could not be told from a hollow.


def add_false_echoes(
    random: np.random.Generator, terrain: Terrain, points: Floats, codes: NDArray[np.uint8]
) -> None:
    """Moves some points far down or up, and gives them the code of low or of high noise."""
    ground = terrain.at(*points[:, :2].T)
    heights = np.full(len(points), np.nan)  # the new ones, over the ground
    rows = np.flatnonzero(random.random(len(points)) < log_uniform(random, 2e-5, 4e-3))
    heights[rows] = -log_uniform(random, 1, log_uniform(random, 10, 200), len(rows))
    raised = rows[random.random(len(rows)) < random.choice([0, 0.4])]
    heights[raised] = (points[:, 2] - ground)[raised] + log_uniform(random, 35, 300, len(raised))
    for middle in points[random.integers(len(points), size=random.poisson(2.5))]:
        offsets = (points - middle)[:, :2] @ random.normal(0, 0.8, (2, 2))
        is_near = np.hypot(*offsets.T) < log_uniform(random, 1, 14)
        rows = np.flatnonzero(is_near)
        rows = rows[random.random(len(rows)) < log_uniform(random, 0.02, 0.6)]
        depth = log_uniform(random, 1.5, 60)
        scatter = random.normal(1, log_uniform(random, 0.002, 0.35), len(rows))
        kind = random.choice(["cluster", "mirror", "haze"], p=[0.6, 0.25, 0.15])
        if kind == "cluster":
            tilt = random.normal(0, random.choice([0.02, 1]), 2)
            heights[rows] = offsets[rows] @ tilt - depth * scatter
        elif kind == "mirror":  # A reflection shows what stands nearby, upside down.
            heights[rows] = (ground - points[:, 2])[rows] * scatter - random.choice([0, depth])
        else:
            top = (points[:, 2] - ground)[is_near].max()
            heights[rows] = top + 30 + 4 * depth * abs(scatter) + random.normal(0, 2, len(rows))
        if kind != "haze":
            heights[rows[heights[rows] > -_LEAST_DEPTH]] = np.nan
    rows = np.flatnonzero(~np.isnan(heights))
    points[rows, 2] = ground[rows] + heights[rows]
    codes[rows] = np.where(heights[rows] < 0, LOW_NOISE, HIGH_NOISE)
