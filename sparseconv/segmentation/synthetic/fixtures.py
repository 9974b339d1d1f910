"""Simulated things that are neither plants nor buildings: cars, walls, wires and bridges."""

import math
from typing import Any

import numpy as np

from .shapes import BRIDGE, OTHER, WIRE, rotated
from .terrain import log_uniform
from .world import Parcel, World


def cars(world: World, x: Any, y: Any, angle: Any) -> None:
    """Adds cars, and a few vans and lorries, where the ground is level."""
    random = world.random
    x, y = world.vacant(x, y)
    is_level = world.terrain.slope_at(x, y) < 0.25
    x, y = x[is_level], y[is_level]
    size = random.choice([1, 1.3, 2.3], len(x), p=[0.87, 0.1, 0.03])
    size *= random.uniform(0.9, 1.1, len(x))
    body = {"width": 0.88 * size**0.4, "ridge": 0.6, "pitch": 3, "hip": 0.55 * size**3}
    length, top = 2.15 * size, 0.85 * size**1.4
    world.add_draped(x, y, angle, length, 0.25, top, code=OTHER, transmission=0.1, **body)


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


def power_line(world: World) -> None:
    """Wires that sag between masts, in straight pieces."""
    random, side = world.random, world.terrain.side
    x, y = random.uniform(-0.2, 0.2, 2) * side
    line = Parcel(x, y, random.uniform(0, math.pi), side, 0)
    height = log_uniform(random, 8, 40)
    span, piece = height * 6, 2.0
    masts = np.arange(-side, side + span, span) - random.uniform(0, span)
    x, y = line.to_world(masts, 0)
    ground = world.terrain.at(x, y)
    mast = {"length": height / 30, "width": height / 30, "penetration": height, "transmission": 0.8}
    world.add_solids(x=x, y=y, bottom=ground, top=ground + height, code=OTHER, **mast)
    ends = np.arange(masts[0], masts[-1], 2 * piece)
    phase = (ends - masts[0]) / span % 1
    levels = np.interp(ends, masts, ground) + height * (1 - phase * (1 - phase))
    middles, tilt = (levels[1:] + levels[:-1]) / 2, (np.diff(levels) / (2 * piece)).clip(-0.6, 0.6)
    wire = {"angle": line.angle, "length": piece, "width": 0.08, "tilt": tilt, "transmission": 0.95}
    for across in np.linspace(-1, 1, random.integers(2, 5)) * height / 7:
        x, y = line.to_world(ends[:-1] + piece, across)
        top = middles - random.choice([0, height / 8])
        world.add_solids(x=x, y=y, bottom=top - 0.1, top=top, code=WIRE, **wire)


def earthwork(world: World) -> None:
    """An embankment, a ditch, or a cutting that may have a bridge over it."""
    random, terrain = world.random, world.terrain
    offset, angle = random.uniform(-0.3, 0.3) * terrain.side, random.uniform(0, math.pi)
    rise = log_uniform(random, 0.6, 10) * random.choice([-1, 1])
    bank = log_uniform(random, 0.35, 2.5)
    half = abs(rise) ** 0.7 * log_uniform(random, 0.5, 4)
    if rise < -3 and random.random() < 0.5:
        x, y = rotated(random.uniform(-0.25, 0.25) * terrain.side, offset, angle)
        deck = Parcel(x, y, angle + math.pi / 2, half - rise / bank, random.uniform(1.5, 9))
        world.add_draped(x, y, deck.angle, deck.length, -1, 0.1, width=deck.width, code=BRIDGE)
        x, y = deck.to_world(0, np.array([-1, 1]) * deck.width)
        railing = {"width": 0.1, "transmission": 0.5, "code": BRIDGE}
        world.add_draped(x, y, deck.angle, deck.length, 0, 1.1, **railing)
    terrain.add_line(offset, angle, half, rise, bank)
