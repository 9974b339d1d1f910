"""Simulated trees, bushes, hedges and crops."""

import math
from typing import Any

import numpy as np

from .shapes import PLANT
from .terrain import spread
from .world import Plot, World

_CLUMPS = 7  # in a crown


class Flora:
    """What grows in a scene, and in which season."""

    def __init__(self, world: World) -> None:
        self._world, self._random = world, world.random
        random = world.random
        self._conifers = random.choice([0, 0.1, 0.5, 1])  # their share of the trees
        is_bare = random.random() < 0.35
        # The path between echoes, in metres, in a broadleaf's crown and in a conifer's.
        self._leaves = spread(random, 2, 9) if is_bare else spread(random, 0.25, 2.5)
        self._needles = spread(random, 0.4, 2.5)
        self._height = spread(random, 7, 32)
        self._clearings = world.terrain.noise(8, spread(random, 40, 300)) + random.uniform(0, 2.5)

    def forest(self, plot: Plot) -> None:
        random, terrain = self._random, self._world.terrain
        height = self._height * random.uniform(0.6, 1.2)
        x, y = plot.scatter(random, (1.5 + height / 4) ** 2 * spread(random, 0.5, 2.5))
        grows = (terrain.at(x, y, self._clearings) > 0) & (terrain.slope_at(x, y) < 1.6)
        self.trees(x[grows], y[grows], height)
        if random.random() < 0.65:
            self.bushes(*plot.scatter(random, spread(random, 8, 120)), spread(random, 0.8, 5))

    def scrub(self, plot: Plot) -> None:
        random = self._random
        x, y = plot.scatter(random, spread(random, 3, 60))
        grows = self._world.terrain.at(x, y, self._clearings) > 0.5
        self.bushes(x[grows], y[grows], spread(random, 0.7, 3.5))
        self.trees(*plot.scatter(random, spread(random, 200, 4000)), spread(random, 4, 15))

    def field(self, plot: Plot) -> None:
        """Bare, or with an orchard, vines or a tall crop."""
        random = self._random
        use = random.choice(["bare", "orchard", "rows", "crop"], p=[0.7, 0.1, 0.1, 0.1])
        gap = {"bare": math.inf, "orchard": random.uniform(5, 9), "rows": 2.8, "crop": 5}[use]
        along, across = np.meshgrid(
            np.arange(-plot.length + 5, plot.length - 4, max(min(gap, 1e3), 5)),
            np.arange(-plot.width + 5, plot.width - 4, min(gap, 1e3)),
        )
        x, y = plot.place(along.ravel(), across.ravel())
        if use == "orchard":
            self.trees(x, y, random.uniform(3, 8))
        elif use != "bare":
            tops = random.uniform(0.9, 2.5) * random.uniform(0.9, 1.1, len(x))
            fields = {"width": 2.5 if use == "crop" else 0.35, "softness": spread(random, 0.3, 1.5)}
            self._world.add_runs(x, y, plot.angle, 2.5, 0, tops, gaps=0.5, code=PLANT, **fields)

    def hedge(self, x: Any, y: Any, angle: float, length: float) -> None:
        """From pieces of this half length at these places."""
        random = self._random
        tops = spread(random, 0.9, 3.5) * random.uniform(0.9, 1.1, len(x))
        shape = {"width": random.uniform(0.35, 1.1), "ridge": 0.3, "pitch": 1}
        leaves = {"softness": spread(random, 0.08, 0.6), "gaps": random.uniform(0.05, 0.5)}
        self._world.add_runs(x, y, angle, length, 0, tops, code=PLANT, **shape, **leaves)

    def bushes(self, x: Any, y: Any, height: float) -> None:
        x, y = self._world.free(x, y)
        random = self._random
        heights = height * spread(random, 0.4, 1.4, len(x))
        self._world.add_clumps(
            x=x,
            y=y,
            z=self._world.terrain.at(x, y) + 0.35 * heights,
            radius=(0.3 + heights * 0.5) * spread(random, 0.6, 1.8, len(x)),
            half_height=0.65 * heights,
            spacing=min(self._leaves, 3) * spread(random, 0.25, 1, len(x)),
        )

    def trees(self, x: Any, y: Any, height: float) -> None:
        """A broadleaf's crown is clumps in a ball, and a conifer's a stack that narrows upward."""
        x, y = self._world.free(x, y)
        random, each, parts = self._random, (len(x), 1), (len(x), _CLUMPS)
        x, y = x[:, None], y[:, None]
        ground, heights = self._world.terrain.at(x, y), height * random.uniform(0.55, 1.2, each)
        is_conifer = random.random(each) < self._conifers
        radii = (0.8 + heights * np.where(is_conifer, 0.11, 0.21)) * spread(random, 0.7, 1.4, each)
        depths = heights * random.uniform(0.3, 0.7) * random.uniform(0.8, 1.3, each)

        directions = random.standard_normal((3, *parts))
        dx, dy, dz = (
            directions / np.linalg.norm(directions, axis=0) * random.uniform(0.3, 0.7, parts)
        )
        sizes = random.uniform(0.35, 0.65, parts)
        down = (np.arange(_CLUMPS) + 0.7) / _CLUMPS  # each tier's place, from the tip
        self._world.add_clumps(
            x=x + dx * radii * np.where(is_conifer, 0.3 * down, 1),
            y=y + dy * radii * np.where(is_conifer, 0.3 * down, 1),
            z=ground + heights - depths * np.where(is_conifer, down, (1 - dz) / 2),
            radius=radii * np.where(is_conifer, down * (0.5 + sizes), sizes),
            half_height=depths * np.where(is_conifer, 0.7 / _CLUMPS, sizes / 2),
            spacing=np.where(is_conifer, self._needles, self._leaves)
            * spread(random, 0.6, 1.7, each),
        )
        trunk = {"length": 0.08 + heights / 150, "width": 0.08 + heights / 150, "gaps": 0.3}
        tops = ground + heights - depths / 2
        self._world.add_solids(x=x, y=y, bottom=ground - 1, top=tops, code=PLANT, **trunk)
