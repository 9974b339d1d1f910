"""Simulated buildings: houses, old towns, towers and halls."""

import math
from typing import Any

import numpy as np

from .shapes import UPRIGHT, turned
from .terrain import spread
from .world import Plot, World


def houses(world: World, plot: Plot) -> None:
    """Detached, each with a wing, and some with a shed."""
    random = world.random
    along, across = _lots(plot, *random.uniform(17, 34, 2))
    is_built = random.random(len(along)) < random.uniform(0.35, 1)
    count = int(is_built.sum())
    x, y = plot.place(*(each[is_built] + random.uniform(-3, 3, count) for each in (along, across)))
    angle = plot.angle + random.integers(0, 2, count) * math.pi / 2
    angle += random.normal(0, random.choice([0.02, 0.4]), count)
    length, width = random.uniform(4, 9, count), random.uniform(3, 5.5, count)
    walls, flat = (
        random.uniform(2.4, random.uniform(3.5, 9), count),
        random.choice([0.05, 0.3, 0.9]),
    )
    if random.random() < 0.5:
        for place in zip(x, y, angle, zip(length + 3, width + 3, strict=True), strict=True):
            world.terrain.level(*place, float(world.terrain.at(*place[:2])))
    _add(world, x, y, angle, length, width, walls, flat)

    dx, dy = turned(length * random.uniform(-0.8, 0.8, count), width, angle)
    wing = random.uniform(1.5, 5, count), random.uniform(1.8, 3.5, count)
    lower = (walls * random.uniform(0.5, 1, count)).clip(2.2)
    _add(world, x + dx, y + dy, angle + math.pi / 2, *wing, lower, max(flat, 0.3))
    x, y = world.free(*plot.scatter(random, spread(random, 400, 3000)))
    shed = random.uniform(1.5, 4, len(x)), random.uniform(1.2, 2.5, len(x))
    _add(world, x, y, plot.angle, *shed, random.uniform(2, 3, len(x)), 0.5)


def old_town(world: World, plot: Plot) -> None:
    """Houses wall to wall, with narrow streets and a few yards."""
    random = world.random
    street, front, depth = random.uniform(1.5, 6), random.uniform(6, 16), random.uniform(8, 15)
    block = plot._replace(length=plot.length - street, width=plot.width - street)
    along, across = _lots(block, front, depth)
    front, depth = 2 * block.length / len(set(along)), 2 * block.width / len(set(across))
    is_inner = (abs(along) < block.length - front) & (abs(across) < block.width - depth)
    is_built = random.random(len(along)) < np.where(is_inner, random.uniform(0, 0.95), 0.95)
    count = int(is_built.sum())
    walls = spread(random, 5, 22) * random.uniform(1 - random.uniform(0.05, 0.5), 1.15, count)
    walls = np.where(is_inner[is_built], walls * random.uniform(0.3, 1, count), walls).clip(2.5)
    is_turned = random.random(count) < random.choice([0, 0.5])
    sides = np.where(is_turned, depth, front) / 2, np.where(is_turned, front, depth) / 2
    angle = plot.angle + is_turned * math.pi / 2 + random.normal(0, 0.02, count)
    place = plot.place(along[is_built], across[is_built])
    _add(world, *place, angle, *sides, walls, random.choice([0.05, 0.3, 0.9]))


def towers(world: World, plot: Plot) -> None:
    """Blocks of flats and offices, some on a podium."""
    random = world.random
    x, y = plot.place(*_lots(plot, random.uniform(40, 80), random.uniform(30, 60)))
    count = len(x)
    length, width = random.uniform(9, 30, count), random.uniform(5, 14, count)
    walls = spread(random, 9, 70) * spread(random, 0.6, 1.6, count)
    _add(world, x, y, plot.angle, length, width, walls, 0.85)
    if random.random() < 0.5:
        _add(world, x + 3, y, plot.angle, length + 5, width * 1.7, random.uniform(3, 12, count), 1)
    for side in (-1, 1):  # balconies
        dx, dy = turned(0, side * (width + 0.6), plot.angle)
        floors = world.terrain.at(x, y) + (walls * random.uniform(0.1, 0.9, (3, count))).round()
        slab = {"length": 0.8 * length, "width": 0.7, "bottom": floors, "top": floors + 0.9}
        world.add_solids(x=x + dx, y=y + dy, angle=plot.angle, **slab)


def hall(world: World, plot: Plot) -> None:
    """One very large roof on level ground: flat, nearly so, or in bays."""
    random = world.random
    length, width = (half * random.uniform(0.55, 0.92) for half in (plot.length, plot.width))
    ground = float(world.terrain.at(plot.x, plot.y))
    world.terrain.level(plot.x, plot.y, plot.angle, (length + 6, width + 6), ground)
    top = ground + spread(random, 3.5, 18)
    bays = random.choice([1, 1, 2, max(1, int(width / random.uniform(3, 10)))])
    x, y = plot.place(0, (np.arange(bays) + 0.5) * 2 * width / bays - width)
    pitch = spread(random, 0.005, 0.15) if bays < 3 else spread(random, 0.05, 0.6)
    tops = top + (bays == 2) * random.uniform(0, 3, bays)
    roof = {"top": tops, "pitch": pitch, "ridge": min(pitch * width / bays, 8)}
    shape = {"angle": plot.angle, "length": length, "width": width / bays, "bottom": ground - 5}
    world.add_solids(x=x, y=y, softness=spread(random, 0.002, 0.1), **shape, **roof)
    x, y = Plot(*plot[:3], length - 2, width - 2).scatter(random, spread(random, 60, 6000))
    sides = dict(zip(("length", "width"), spread(random, 0.4, 3, (2, len(x))), strict=True))
    tops = tops.max() + roof["ridge"] / 2 + spread(random, 0.3, 3, len(x))
    world.add_solids(x=x, y=y, angle=plot.angle, bottom=top - 1, top=tops, **sides)


def _lots(plot: Plot, front: float, depth: float) -> tuple[Any, Any]:
    """The middles of lots of about this size, on the plot's own axes."""
    lines = (
        ((np.arange(count := max(1, int(2 * half / size))) + 0.5) * 2 / count - 1) * half
        for half, size in ((plot.length, front), (plot.width, depth))
    )
    along, across = np.meshgrid(*lines)
    return along.ravel(), across.ravel()


def _add(
    world: World, x: Any, y: Any, angle: Any, length: Any, width: Any, walls: Any, flat: float
) -> None:
    """Walls, a roof that overhangs them, and things on the roof. `flat` is a share of the roofs."""
    random, terrain = world.random, world.terrain
    is_sound = (terrain.slope_at(x, y) < 0.65) & (terrain.at(x, y) > terrain.water)
    columns = np.broadcast_arrays(x, y, angle, length, width, walls)
    x, y, angle, length, width, walls = (column[is_sound] for column in columns)
    count, ground = len(x), terrain.at(x, y)
    top = ground + walls + terrain.slope_at(x, y) * width * random.uniform(0.3, 1, count)
    is_flat = random.random(count) < flat
    pitch = np.where(is_flat, 0.02, spread(random, 0.25, 1.2) * spread(random, 0.8, 1.25, count))
    ridge = np.minimum(pitch * width * random.choice([1, 1, 1, 0.6], count), 7)
    eaves = np.where(is_flat, 0.02, random.uniform(0.1, 0.8, count))
    place = {"x": x, "y": y, "angle": angle}
    world.add_solids(**place, length=length, width=width, bottom=ground - 12, top=top - 0.1)
    world.add_solids(
        **place,
        length=length + eaves,
        width=width + eaves,
        bottom=top - 0.2,
        top=top,
        ridge=ridge,
        pitch=pitch,
        hip=np.where(random.random(count) < 0.35, pitch, UPRIGHT),
        softness=spread(random, 0.002, 0.1, count),
        gaps=np.where(random.random(count) < 0.04, 0.6, 0),  # glass
    )
    for size in (0.35, 0.5, 1.2):  # chimneys, dormers and machines
        along, across = random.uniform(-0.75, 0.75, (2, count))
        dx, dy = turned(along * length, across * width, angle)
        roof = top + np.minimum(ridge, pitch * width * (1 - abs(across)))
        half = size * random.uniform(0.7, 1.3, count) * (width / 4).clip(0.3, 2.5)
        tops = np.where(random.random(count) < 0.5, roof + spread(random, 0.4, 2, count), top)
        sides = {"length": half, "width": half}
        world.add_solids(x=x + dx, y=y + dy, angle=angle, bottom=top - 0.1, top=tops, **sides)
    has_parapet = is_flat & (random.random(count) < 0.6)
    tops = top + has_parapet * random.uniform(0.3, 1.1, count)
    for turn, (out, half) in enumerate([(width, length), (length, width)] * 2):
        facing = angle + turn * math.pi / 2
        dx, dy = turned(0, out - 0.15, facing)
        rim = {"x": x + dx, "y": y + dy, "angle": facing, "length": half, "top": tops}
        rim = {name: values[has_parapet] for name, values in (rim | {"bottom": top - 0.1}).items()}
        world.add_solids(width=0.15, **rim)
