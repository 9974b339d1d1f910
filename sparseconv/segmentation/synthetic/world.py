"""A simulated landscape: its terrain, and the shapes that stand on it."""

from typing import Any, NamedTuple

import numpy as np

from . import shapes
from .terrain import Terrain


class Parcel(NamedTuple):
    """A rectangle of land."""

    x: float
    y: float
    angle: float
    length: float  # half of it, along the angle
    width: float  # half of it

    def to_world(self, along: Any, across: Any) -> tuple[Any, Any]:
        """Converts coordinates along its own axes to the world's."""
        x, y = shapes.rotated(along, across, self.angle)
        return x + self.x, y + self.y

    def scatter(self, random: np.random.Generator, area_each: float) -> tuple[Any, Any]:
        """Draws a Poisson process on it, with one point to this area on average."""
        count = random.poisson(4 * self.length * self.width / area_each)
        along, across = random.uniform(-1, 1, (2, count))
        return self.to_world(along * self.length, across * self.width)


class World:
    def __init__(self, random: np.random.Generator, terrain: Terrain) -> None:
        self.random, self.terrain = random, terrain
        self.solids, self.clumps = [shapes.solids(x=[])], [shapes.clumps(x=[])]

    def add_solids(self, **fields: Any) -> None:
        self.solids.append(shapes.solids(**fields))

    def add_clumps(self, **fields: Any) -> None:
        self.clumps.append(shapes.clumps(**fields))

    def add_draped(
        self, x: Any, y: Any, angle: Any, length: Any, low: Any, high: Any, **fields: Any
    ) -> None:
        """Adds solids that follow the ground's slope. `low` and `high` are heights above it."""
        dx, dy = shapes.rotated(length, 0, angle)
        back, front = self.terrain.at(x - dx, y - dy), self.terrain.at(x + dx, y + dy)
        ground, tilt = (back + front) / 2, ((front - back) / (2 * length)).clip(-0.6, 0.6)
        place = {"x": x, "y": y, "angle": angle, "length": length, "tilt": tilt}
        self.add_solids(**place, bottom=ground + low, top=ground + high, **fields)

    def vacant(self, x: Any, y: Any) -> tuple[Any, Any]:
        """Keeps the positions that are neither under water nor in a building."""
        built = np.concatenate(self.solids)
        self.solids = [built]
        built = built[(built["code"] == shapes.BUILDING) & (built["width"] > 1.5)]
        if len(x):
            gap = np.hypot(built["x"] - x.mean(), built["y"] - y.mean())
            built = built[gap < np.hypot(np.ptp(x), np.ptp(y)) + built["length"] + built["width"]]
        offsets = x[:, None] - built["x"], y[:, None] - built["y"]
        along, across = shapes.rotated(*offsets, -built["angle"])
        is_inside = (abs(along) < built["length"] + 0.5) & (abs(across) < built["width"] + 0.5)
        is_free = ~is_inside.any(1) & (self.terrain.at(x, y) > self.terrain.water)
        return x[is_free], y[is_free]
