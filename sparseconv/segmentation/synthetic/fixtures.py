"""Simulated things that are neither plants nor buildings: cars, walls and street furniture."""

from typing import Any

import numpy as np

from .shapes import OTHER
from .terrain import log_uniform
from .world import Parcel, World


def cars(world: World, x: Any, y: Any, angle: Any) -> None:
    """Adds cars, and a few vans and lorries, where the ground is level."""
    x, y = world.vacant(x, y)
    is_level = world.terrain.slope_at(x, y) < 0.25
    x, y = x[is_level], y[is_level]
    cars_at(world, x, y, angle, world.terrain.at(x, y))


def cars_at(world: World, x: Any, y: Any, angle: Any, road: Any) -> None:
    """Adds vehicles on a road at these levels. Dark paint and glass return few pulses."""
    random = world.random
    size = random.choice([1, 1.3, 2.3], len(x), p=[0.85, 0.11, 0.04])
    size *= random.uniform(0.9, 1.1, len(x))
    body = {"length": 2.15 * size, "width": 0.88 * size**0.4, "top": road + 0.85 * size**1.4}
    roof = {"ridge": 0.6, "pitch": 3, "hip": 0.55 * size**3}
    paint = {"reflectance": random.uniform(0.4, 1.5, len(x)), "transmission": 0.1}
    world.add_solids(x=x, y=y, angle=angle, bottom=road + 0.25, code=OTHER, **body, **roof, **paint)


def car_park(world: World, parcel: Parcel) -> None:
    along, across = np.meshgrid(
        np.arange(-parcel.length + 4, parcel.length - 4, 8),
        np.arange(-parcel.width, parcel.width, 2.6),
    )
    is_taken = world.random.random(along.shape) < log_uniform(world.random, 0.03, 0.7)
    cars(world, *parcel.to_world(along[is_taken], across[is_taken]), parcel.angle)


def wall(world: World, x: Any, y: Any, angle: float, length: float) -> None:
    """Adds a wall or a fence, made of segments of this half length at these positions."""
    random = world.random
    build = {"width": log_uniform(random, 0.04, 0.25), "transmission": random.choice([0, 0.7])}
    world.add_draped(x, y, angle, length, -0.5, random.uniform(0.8, 2.2), code=OTHER, **build)


def street_furniture(world: World, parcel: Parcel) -> None:
    """Poles, bins and benches."""
    random = world.random
    x, y = world.vacant(*parcel.scatter(random, log_uniform(random, 150, 1500)))
    heights = log_uniform(random, 0.5, 9, len(x))
    half = (0.7 / heights).clip(0.1, 0.8) * random.uniform(0.6, 1.3, len(x))
    world.add_draped(x, y, parcel.angle, half, 0, heights, width=0.7 * half, code=OTHER)
