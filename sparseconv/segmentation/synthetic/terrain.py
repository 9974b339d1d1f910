"""The bare ground of a simulated survey, as a raster about the origin."""

import math
from typing import Any

import numpy as np
from scipy import fft, ndimage

from .shapes import Floats, rotated

TERRAINS = ("plain", "hills", "mountains", "cliffs", "terraces", "quarry", "coast")
CELLS = 512  # along each side
_DRY = -1e4  # the level of the water where there is none


def log_uniform(random: np.random.Generator, low: float, high: float, size: Any = None) -> Any:
    """Draws numbers whose logarithms are uniform."""
    return np.exp(random.uniform(math.log(low), math.log(high), size))


def surface_samples(
    random: np.random.Generator,
    raster: Floats,
    cell: float,
    density: float,
    plan: float,
    faces: float,
) -> Floats:
    """[2, N] random positions on a raster of heights, in cells.

    Args:
        plan, faces: the shares of `density` for its area in plan, and for what its slopes add.
    """
    corners = raster[:-1, :-1], raster[1:, :-1], raster[:-1, 1:], raster[1:, 1:]
    slopes = np.hypot(corners[3] - corners[0], corners[1] - corners[2]) / (math.sqrt(2) * cell)
    counts = random.poisson(density * cell**2 * (plan + faces * (np.hypot(1, slopes) - 1)))
    cells = np.indices(counts.shape).reshape(2, -1).repeat(counts.ravel(), 1)
    return cells + random.random(cells.shape)


class Terrain:
    """Rasters of the ground's heights, the water's levels, and where nothing may be built or grow.

    Args:
        relief: one of `TERRAINS`, or the heights.
    """

    def __init__(self, random: np.random.Generator, side: float, relief: str | Floats) -> None:
        self._random, self.side, self._cell = random, side, side / CELLS
        self._axis = (np.arange(CELLS, dtype=np.float32) - CELLS / 2) * self._cell
        self.water: Floats = np.full((CELLS, CELLS), _DRY, np.float32)
        self.is_reserved = np.zeros((CELLS, CELLS), bool)
        if isinstance(relief, str):
            relief = self._relief(relief)
            relief -= np.median(relief)
        self.heights = relief

    def axes(self, x: float, y: float, angle: float) -> tuple[Floats, Floats]:
        """Each cell's coordinates along and across a line through this point."""
        x, y, angle = np.float32([x, y, angle])  # type: ignore[arg-type, misc]
        return rotated(self._axis[:, None] - x, self._axis - y, -angle)

    def water_at(self, x: Any, y: Any) -> Floats:
        return self.water[self._nearest(x), self._nearest(y)]

    def is_reserved_at(self, x: Any, y: Any) -> Any:
        return self.is_reserved[self._nearest(x), self._nearest(y)]

    def _nearest(self, position: Any) -> Any:
        return np.rint(position / self._cell + CELLS / 2).clip(0, CELLS - 1).astype(int)

    def faces(self, density: float) -> Floats:
        """[N, 3] points on the steep ground, which a view from the side adds to one from above."""
        at = surface_samples(self._random, self.heights, self._cell, density, 0, 1)
        x, y = (at - CELLS / 2) * self._cell
        return np.c_[x, y, self.at(x, y)]

    def overhung(self, points: Floats) -> Floats:
        """Moves points sideways by an amount that varies with height, so that cliffs overhang."""
        random, (x, y, z) = self._random, points.T
        slopes = np.hypot(*np.gradient(self.heights, self._cell))
        share = self.at(x, y, ndimage.gaussian_filter((slopes - 1).clip(0, 1), 2 / self._cell))
        moves = np.zeros_like(points)
        for wavelength in log_uniform(random, 4, 40, 4):
            wave = np.sin(2 * math.pi * z / wavelength + 2 * self.at(x, y, self.noise(8, 60)))
            moves[:, :2] += np.outer(share * wave, random.normal(0, wavelength / 14, 2))
        return points + moves

    def at(self, x: Any, y: Any, raster: Floats | None = None) -> Floats:
        """The ground's heights at these positions, or those of another raster."""
        positions = np.stack(np.broadcast_arrays(x, y)) / self._cell + CELLS / 2
        raster = self.heights if raster is None else raster
        found = ndimage.map_coordinates(raster, positions.reshape(2, -1), order=1, mode="nearest")
        return found.reshape(positions.shape[1:])

    def slope_at(self, x: Any, y: Any, run: float = 4) -> Floats:
        across = self.at(x + run, y) - self.at(x - run, y)
        return np.hypot(across, self.at(x, y + run) - self.at(x, y - run)) / (2 * run)

    def noise(self, shortest: float, longest: float, power: float = 2) -> Floats:
        """A Gaussian random field of unit variance, with a power-law spectrum in this band."""
        lines = fft.fftfreq(CELLS, self._cell), fft.rfftfreq(CELLS, self._cell)
        squares = np.add.outer(*(line.astype(np.float32) ** 2 for line in lines))
        spectrum = (squares + longest**-2) ** (-power / 2)
        spectrum *= np.exp(-(squares * max(shortest, self._cell) ** 2).clip(max=30))
        spectrum[0, 0] = 0
        waves = self._random.standard_normal((*spectrum.shape, 2), np.float32).view(np.complex64)
        raster = fft.irfft2(waves[..., 0] * (spectrum / spectrum.max()))
        return raster / raster.std()

    def level(
        self, x: float, y: float, angle: float, half: tuple[float, float], height: float
    ) -> None:
        """Cuts and fills a rectangle to a height, with banks around it."""
        bank = float(log_uniform(self._random, 0.5, 12))  # rise over run
        reach = math.hypot(*half) + 40
        rows, columns = (slice(*self._axis.searchsorted([c - reach, c + reach])) for c in (x, y))
        along, across = rotated(self._axis[rows, None] - x, self._axis[columns] - y, -angle)
        slack = bank * np.maximum(abs(along) - half[0], abs(across) - half[1]).clip(0)
        part = self.heights[rows, columns]
        change = (part.clip(height - slack, height + slack) - part) * ~self.is_reserved[
            rows, columns
        ]
        part += change * (1 - (slack / (40 * bank)).clip(max=1) ** 2)  # It fades within the reach.

    def add_crags(self) -> None:
        """Adds outcrops and boulders with steep sides, in patches."""
        random = self._random
        size = log_uniform(random, 2, 25)
        field = (
            self.noise(size / 8, size, 1.7) + 0.7 * self.noise(30, 150) - random.uniform(1.2, 2.6)
        )
        steep = (field * log_uniform(random, 1.5, 8)).clip(0, 1)
        self.heights += size * random.uniform(0.15, 0.45) * (steep + 0.5 * field.clip(0))

    def roughen(self, deviation: float) -> None:
        """Adds bumps and boulders, in patches."""
        patches = (self.noise(10, 80) + 0.7).clip(0.1, 1.5)
        bumps = self.noise(0.7, log_uniform(self._random, 2, 12))
        self.heights += deviation * patches * (bumps + 3 * (bumps - 1.8).clip(0))

    def _relief(self, kind: str) -> Floats:
        random = self._random
        if kind == "plain":
            return self._sloped(log_uniform(random, 0.001, 0.06), log_uniform(random, 6, 80))
        if kind in ("hills", "coast"):
            return self._sloped(random.uniform(0.06, 0.35), shortest=log_uniform(random, 5, 60))
        if kind == "mountains":
            gullies = abs(self.noise(log_uniform(random, 5, 30), 250, 2.4))
            gullies *= random.choice([-1, 1]) * random.uniform(0.1, 0.45) / self._steepness(gullies)
            return self._sloped(random.uniform(0.35, 0.9)) + gullies
        if kind == "terraces":
            smooth = self._sloped(random.uniform(0.12, 0.55), shortest=25)
            return self._stepped(smooth, random.uniform(0.8, 4), random.uniform(0.05, 0.35))
        if kind == "quarry":
            x, y = random.uniform(-0.2, 0.2, 2) * self.side
            rim = np.hypot(self._axis[:, None] - x, self._axis - y) + 10 * self.noise(20, 150)
            depth = (random.uniform(0.15, 0.4) * self.side - rim) * random.uniform(0.4, 1)
            pit = self._stepped(depth.clip(0, random.uniform(15, 70)), random.uniform(4, 14), 0.25)
            land = self._sloped(log_uniform(random, 0.02, 0.25))
            return land + pit * random.choice([-1, -1, 0.5])
        heights = self._sloped(log_uniform(random, 0.03, 0.6))
        for _ in range(random.integers(1, 4)):  # Each cliff follows a contour of a random field.
            field = self._sloped(1, shortest=log_uniform(random, 4, 30))
            drop = log_uniform(random, 4, 90)
            run = drop / log_uniform(random, 1.2, 10)
            foot = np.quantile(field[::8, ::8], random.uniform(0.3, 0.7))
            face = ((field - foot) / run).clip(0, 1)
            ledges = 4 * face * (1 - face) * self.noise(1.5, 20) * min(drop / 8, 3)
            heights += drop * face * (1 + 0.15 * self.noise(30, 200)) + ledges
        return heights

    def _sloped(self, steepness: float, shortest: float = 6) -> Floats:
        """Rolling ground on a tilted plane, with this rise over run on average."""
        longest = log_uniform(self._random, 100, 800)
        waves = self.noise(shortest, longest, self._random.uniform(2.3, 3))
        tilt, _ = rotated(self._axis[:, None], self._axis, self._random.uniform(0, 2 * math.pi))
        share = self._random.uniform(0, 0.95)
        waves *= math.sqrt(1 - share**2) / self._steepness(waves)
        return (steepness * (waves + share * tilt)).astype(np.float32)

    def _steepness(self, raster: Floats) -> float:
        return float(math.sqrt(2) * np.diff(raster, axis=0).std() / self._cell)

    @staticmethod
    def _stepped(heights: Floats, step: float, riser: float) -> Floats:
        """Flat steps, with `riser` of each one's width taken by the rise to the next."""
        whole = np.floor(heights / step)
        return step * (whole + ((heights / step - whole) / riser).clip(max=1))
