"""Simulated transmission lines on lattice pylons, and distribution lines on poles."""

import itertools
import math

import numpy as np

from .shapes import OTHER, PYLON, WIRE, Floats
from .terrain import log_uniform
from .world import Parcel, World

_CORNERS = np.array([[1, 1, -1, -1], [1, -1, -1, 1]])


def transmission_line(world: World) -> None:
    """One line, or several side by side, in a corridor that may be kept clear."""
    random, terrain = world.random, world.terrain
    line, height = world.line(), log_uniform(random, 14, 60)
    span, arm = height * random.uniform(5, 9), height * random.uniform(0.1, 0.25)
    first = random.uniform(-0.5, 0.5) * random.choice([span, 0.5 * world.focus])
    lines = int(random.choice([1, 1, 1, 2, 3]))
    for index in range(lines):
        route = Parcel(*line.to_world(first, index * (2 * arm + 12)), line.angle, 0, 0)
        # Each row is a conductor's offset across the line, and its height on the pylon.
        if random.random() < 0.45:
            rows = [(side * arm, 0.85 * height) for side in (-1.3, 0, 1.3)]
            rows += [(side * arm, height) for side in (-0.7, 0.7)]
        else:
            tiers = np.linspace(0.88, 0.62, random.integers(2, 4)) * height
            sides = (-1, 1) if random.random() < 0.75 else (1,)
            arms = arm * random.uniform(0.7, 1.2, len(tiers))
            rows = [(s * a, z) for s in sides for a, z in zip(arms, tiers, strict=True)]
            rows += [(0, height)]
        along = np.arange(-math.ceil(terrain.side / span), terrain.side / span + 1) * span
        feet = terrain.at(*route.to_world(along, 0))
        for at in np.flatnonzero(abs(along) < terrain.side):
            site = Parcel(*route.to_world(along[at], 0), route.angle, 0, 0)
            _pylon(world, site, float(feet[at]), height, rows)
        bundle = random.choice([0, 0.2])  # Twin conductors are this far from their middle.
        wires = [(y + side, z) for y, z in rows for side in {-bundle, bundle}]
        _wires(world, route, along, feet, wires, height * random.uniform(0.12, 0.35))
        if random.random() < 0.6:
            terrain.is_reserved |= abs(terrain.axes(*route[:3])[1]) < arm + random.uniform(2, 12)


def distribution_line(world: World, route: Parcel) -> None:
    """Wires between poles along a parcel's axis, with a few that branch off to houses."""
    random, terrain = world.random, world.terrain
    height, span = random.uniform(5.5, 14), random.uniform(25, 80)
    along = np.arange(-route.length, route.length + span, span) - random.uniform(0, span / 2)
    x, y = route.to_world(along, 0)
    feet, arm = terrain.at(x, y), random.uniform(0.3, 1.4)
    base, up = np.stack([x, y, feet]), np.array([[0], [0], [height]])
    world.add_struts(base, base + up, 0.14, OTHER)
    left, right = (np.stack([*route.to_world(along, side), feet + height]) for side in (-arm, arm))
    world.add_struts(left, right, 0.07, OTHER)
    count = int(random.integers(1, 5))
    wires = [(offset, height) for offset in np.linspace(-arm, arm, count) * (count > 1)]
    wires += [(0, height - drop) for drop in random.uniform(0.5, 3.5, random.integers(5))]
    _wires(world, route, along, feet, wires, span * random.uniform(0.008, 0.035))
    has_branch = random.random(len(x)) < random.choice([0, 0.6])
    x, y = np.stack([x, y]) + random.normal(0, 13, (2, len(x)))
    houses = np.stack([x, y, terrain.at(x, y) + random.uniform(3.5, 6)])
    world.add_struts((base + 0.85 * up)[:, has_branch], houses[:, has_branch], 0.04, WIRE)


def _wires(
    world: World,
    route: Parcel,
    supports: Floats,
    feet: Floats,
    wires: list[tuple[float, float]],
    sag: float,
) -> None:
    """Hangs each wire, given by its offset and height, in a parabola between the supports."""
    random, terrain = world.random, world.terrain
    along = np.arange(supports[0], supports[-1], 4.0)
    along = along[abs(along) < terrain.side]
    phase = (along - supports[0]) / (supports[1] - supports[0]) % 1
    levels = np.interp(along, supports, feet) - 4 * sag * phase * (1 - phase)
    # A wire is seen if the beam's footprint touches it, so its radius stands for that too.
    radius = log_uniform(random, 0.025, 0.25)
    for offset, height in wires:
        points = np.stack([*route.to_world(along, offset), levels + height])
        is_aloft = (points[2] > terrain.at(*points[:2]) + 3)[1:]
        pieces = points[:, 1:][:, is_aloft], points[:, :-1][:, is_aloft]
        world.add_struts(*pieces, radius * random.uniform(0.6, 1.2), WIRE)


def _pylon(
    world: World, site: Parcel, foot: float, height: float, wires: list[tuple[float, float]]
) -> None:
    """A braced tower that narrows upward, or a tube, with an arm to each wire."""
    random = world.random
    radius, is_tube = log_uniform(random, 0.05, 0.2), random.random() < 0.15

    def ring(z: float) -> Floats:
        half = 0.3 if is_tube else 0.5 + 0.11 * height * max(1 - z / height, 0) ** 1.6
        return np.stack([*site.to_world(*_CORNERS * half), np.full(4, foot + z)])

    for low, high in itertools.pairwise(map(ring, np.linspace(-1, height, 9))):
        for turn in (-1, 0, 1):
            world.add_struts(low, np.roll(high, turn, 1), radius * (1.5 - abs(turn) / 2), PYLON)
        world.add_struts(high, np.roll(high, 1, 1), radius, PYLON)
    for offset, z in wires:
        tip = np.array([[*site.to_world(0, offset), foot + z + 1]]).T
        for level in z + 1, z + 1 + height / 20:
            world.add_struts(ring(min(level, height)), tip, radius, PYLON)
