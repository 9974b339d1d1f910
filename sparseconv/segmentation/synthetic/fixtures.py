"""Simulated things that are neither plants nor buildings: cars, walls, wires and bridges."""

import math
from typing import Any

import numpy as np

from .shapes import BRIDGE, OTHER, WIRE, turned
from .terrain import spread
from .world import Plot, World


def cars(world: World, x: Any, y: Any, angle: Any) -> None:
    """With a van or a lorry now and then."""
    random = world.random
    x, y = world.free(x, y)
    is_level = world.terrain.slope_at(x, y) < 0.25
    x, y = x[is_level], y[is_level]
    size = random.choice([1, 1.3, 2.3], len(x), p=[0.87, 0.1, 0.03]) * random.uniform(
        0.9, 1.1, len(x)
    )
    body = {"width": 0.88 * size**0.4, "ridge": 0.6, "pitch": 3, "hip": 0.55 * size**3}
    world.add_runs(x, y, angle, 2.15 * size, 0.25, 0.85 * size**1.4, code=OTHER, gaps=0.1, **body)


def car_park(world: World, plot: Plot) -> None:
    along, across = np.meshgrid(
        np.arange(-plot.length + 4, plot.length - 4, 8), np.arange(-plot.width, plot.width, 2.6)
    )
    is_taken = world.random.random(along.shape) < spread(world.random, 0.03, 0.7)
    cars(world, *plot.place(along[is_taken], across[is_taken]), plot.angle)


def wall(world: World, x: Any, y: Any, angle: float, length: float) -> None:
    """Or a fence, from pieces of this half length at these places."""
    random = world.random
    build = {"width": spread(random, 0.04, 0.25), "gaps": random.choice([0, 0.7]), "code": OTHER}
    world.add_runs(x, y, angle, length, -0.5, random.uniform(0.8, 2.2), **build)


def clutter(world: World, plot: Plot) -> None:
    """Poles, bins and benches."""
    random = world.random
    x, y = world.free(*plot.scatter(random, spread(random, 150, 1500)))
    heights = spread(random, 0.5, 9, len(x))
    half = (0.7 / heights).clip(0.1, 0.8) * random.uniform(0.6, 1.3, len(x))
    world.add_runs(x, y, plot.angle, half, 0, heights, width=0.7 * half, code=OTHER)


def power_line(world: World) -> None:
    """Wires that sag between masts, in straight pieces."""
    random, side = world.random, world.terrain.side
    x, y = random.uniform(-0.2, 0.2, 2) * side
    line = Plot(x, y, random.uniform(0, math.pi), side, 0)
    height = spread(random, 8, 40)
    span, piece = height * 6, 2.0
    masts = np.arange(-side, side + span, span) - random.uniform(0, span)
    x, y = line.place(masts, 0)
    ground = world.terrain.at(x, y)
    frame = {"length": height / 30, "width": height / 30, "softness": height, "gaps": 0.8}
    world.add_solids(x=x, y=y, bottom=ground, top=ground + height, code=OTHER, **frame)
    ends = np.arange(masts[0], masts[-1], 2 * piece)
    phase = (ends - masts[0]) / span % 1
    levels = np.interp(ends, masts, ground) + height * (1 - phase * (1 - phase))
    middles, tilt = (levels[1:] + levels[:-1]) / 2, (np.diff(levels) / (2 * piece)).clip(-0.6, 0.6)
    wire = {"angle": line.angle, "length": piece, "width": 0.08, "tilt": tilt, "gaps": 0.95}
    for across in np.linspace(-1, 1, random.integers(2, 5)) * height / 7:
        x, y = line.place(ends[:-1] + piece, across)
        top = middles - random.choice([0, height / 8])
        world.add_solids(x=x, y=y, bottom=top - 0.1, top=top, code=WIRE, **wire)


def earthwork(world: World) -> None:
    """An embankment, a ditch, or a cutting that may have a bridge over it."""
    random, terrain = world.random, world.terrain
    offset, angle = random.uniform(-0.3, 0.3) * terrain.side, random.uniform(0, math.pi)
    rise, bank = spread(random, 0.6, 10) * random.choice([-1, 1]), spread(random, 0.35, 2.5)
    half = abs(rise) ** 0.7 * spread(random, 0.5, 4)
    if rise < -3 and random.random() < 0.5:
        x, y = turned(random.uniform(-0.25, 0.25) * terrain.side, offset, angle)
        deck = Plot(x, y, angle + math.pi / 2, half - rise / bank, random.uniform(1.5, 9))
        build = {"width": deck.width, "code": BRIDGE}
        world.add_runs(x, y, deck.angle, deck.length, -1, 0.1, **build)
        x, y = deck.place(0, np.array([-1, 1]) * deck.width)
        world.add_runs(x, y, deck.angle, deck.length, 0, 1.1, width=0.1, gaps=0.5, code=BRIDGE)
    terrain.add_line(offset, angle, half, rise, bank)
