"""Simulated rivers, canals, ditches, lakes and the sea."""

import math
from typing import Any

import numpy as np

from . import bridges
from .shapes import OTHER, Floats
from .terrain import log_uniform
from .world import Parcel, World


def river(world: World) -> None:
    """A winding river or a straight canal, most often with a bridge or a culvert."""
    random, terrain = world.random, world.terrain
    line = world.line()
    along, across = terrain.axes(*line[:3])
    half, is_natural = log_uniform(random, 1.5, 70), random.random() < 0.65
    if is_natural:
        wavelength = (half + 8) * random.uniform(2, 6)
        bend = np.sin(along / wavelength) ** 2 * wavelength * random.uniform(-0.8, 0.8)
        across = across - bend + min(0.2 * half, 4) * terrain.noise(3, 8 * half + 10)
    level = _excavate(world, abs(across) - half, is_natural)
    if is_natural:
        terrain.water += along * random.choice([0, 1]) * log_uniform(random, 1e-4, 3e-3)
    if half > 8 and random.random() < 0.4:
        x, y = line._replace(length=100, width=0.8 * half).scatter(random, 60 * half)
        size = log_uniform(random, 2, min(half, 25), len(x))
        hull = {"length": size, "width": size**0.6 / 2, "top": level + size**0.5 / 2, "ridge": 0.8}
        world.add_solids(
            x=x, y=y, angle=line.angle, bottom=level - 1, pitch=1, hip=0.3, code=OTHER, **hull
        )
    # A winding river is where its line is only at the line's middle, so it has one crossing.
    offsets = [0] if is_natural else [0, random.uniform(50, 150)]
    for offset in offsets[: random.choice(3, p=[0.12, 0.58, 0.3])]:
        skew = random.normal(0, 0.25)
        reach = half / math.cos(np.clip(skew, -1, 1)) + log_uniform(random, 0.3, 6 + half)
        span = Parcel(*line.to_world(offset, 0), line.angle + math.pi / 2 + skew, reach, 0)
        if half < 8 and random.random() < 0.2:
            bridges.causeway(world, span, level + log_uniform(random, 0.6, 6))
        else:
            bridges.bridge(world, span, level + log_uniform(random, 1, 3 + half / 2))


def lake(world: World) -> None:
    """A pond, a lake, a dock with straight quays, or a valley flooded to a contour."""
    random, terrain = world.random, world.terrain
    line, radius = world.line(), log_uniform(random, 5, 250)
    along, across = terrain.axes(*line.to_world(0, radius * random.uniform(0.3, 1)), line.angle)
    kind = random.choice(["lake", "dock", "flood"], p=[0.55, 0.2, 0.25])
    if kind == "flood":
        level = np.quantile(terrain.heights[::4, ::4], random.uniform(0.05, 0.45))
        terrain.water = np.maximum(terrain.water, np.float32(level))
        terrain.is_reserved |= terrain.heights < level
    elif kind == "dock":
        _excavate(world, np.maximum(abs(along) - 2 * radius, abs(across) - radius), False)
    else:
        shore = min(0.25 * radius, 25) * terrain.noise(4, 3 * radius)
        _excavate(world, np.hypot(along / random.uniform(1, 2), across) - radius + shore, True)
    world.waves = log_uniform(random, 0.002, 0.02 + radius / 3000)


def sea(world: World, cliff: float = 0) -> None:
    """A shore with a beach, under a cliff of this height."""
    random, terrain = world.random, world.terrain
    _, across = terrain.axes(*world.line()[:3])
    across = across + log_uniform(random, 3, 30) * terrain.noise(1.5, 150, random.uniform(1.6, 2.3))
    _excavate(world, across, True, cliff)
    world.waves = log_uniform(random, 0.02, 0.5)


def ditches(world: World) -> None:
    """Parallel drains across level land, wet or dry."""
    random, terrain = world.random, world.terrain
    gap, half = random.uniform(25, 120), log_uniform(random, 0.5, 3)
    _, across = terrain.axes(*world.line()[:3])
    distance, depth = abs((across + gap / 2) % gap - gap / 2) - half, random.uniform(0.4, 1.6)
    level = np.float32(np.quantile(terrain.heights[::4, ::4], 0.2) - 0.7 * depth)
    terrain.heights -= (1.5 * depth - random.uniform(0.4, 1) * distance.clip(0)).clip(0)
    terrain.is_reserved |= distance < 1
    if random.random() < 0.6:
        terrain.water = np.where(distance < 4, np.maximum(terrain.water, level), terrain.water)


def _excavate(world: World, distance: Floats, is_natural: bool, cliff: float = 0) -> float:
    """Makes water where the distance from its shore is negative, and returns its level."""
    random, terrain = world.random, world.terrain
    near = np.hypot(*terrain.axes(0, 0, 0)) / 20 + abs(distance)
    land = np.quantile(terrain.heights[near <= np.quantile(near[::4, ::4], 0.02)], 0.25)
    level = float(land - (cliff or log_uniform(random, 0.2, 6)))
    beach = log_uniform(random, 0.3, 30) * (is_natural and random.random() < 0.6)
    bank: Any = log_uniform(random, 1, 12) if cliff else log_uniform(random, 0.15, 2)
    bank = bank if is_natural else random.choice([0.6, 30])
    shore = distance.clip(-20, beach) * log_uniform(random, 0.02, 0.2) if beach else 0
    face = bank * (distance - beach).clip(0 if beach else -1 / bank)
    if is_natural:
        face *= np.exp(0.3 * terrain.noise(5, 80))
        rough = log_uniform(random, 0.05, 0.7) if cliff else log_uniform(random, 0.005, 0.15)
        face += rough * terrain.noise(0.7, 8) * (1 + face.clip(0, 10) / 4) * (distance > -8)
    # Land that lies lower than the water is kept from it by a dyke.
    dyke = level + random.uniform(0.3, 1.5) - 0.4 * (distance - beach - 6).clip(0)
    terrain.heights = np.minimum(np.maximum(terrain.heights, dyke), level + shore + face)
    terrain.heights = terrain.heights.astype(np.float32)
    terrain.water = np.where(distance < beach + 3, np.float32(level), terrain.water)
    terrain.is_reserved |= distance < beach + 0.5 + cliff / bank
    return level
