"""Dividing a simulated landscape into parcels, and filling each."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from . import bridges, buildings, fixtures, power_lines, waters
from .plants import Vegetation
from .terrain import Terrain, log_uniform
from .world import Parcel, World

_BUILDERS = {
    "houses": buildings.houses,
    "old town": buildings.old_town,
    "towers": buildings.towers,
    "halls": buildings.hall,
    "glasshouses": buildings.glasshouse,
}
_PLANTERS = {"fields": Vegetation.field, "scrub": Vegetation.scrub, "forest": Vegetation.forest}
COVERS = ("bare", *_PLANTERS, *_BUILDERS)
_LARGEST = {"old town": 70, "houses": 110, "towers": 120, "halls": 260}  # parcel sides, in metres


def landscape(
    random: np.random.Generator, side: float, focus: float, kind: str, covers: Sequence[str]
) -> World:
    world = World(random, terrain := Terrain(random, side, kind), focus)
    is_rocky = kind in ("mountains", "cliffs")
    # Much real ground is as smooth as a roof, so a model must not learn to go by roughness.
    terrain.roughen(log_uniform(random, *((0.02, 0.35) if is_rocky else (0.0005, 0.07))))
    if "halls" in covers and side > 330 and kind == "plain" and random.random() < 0.6:
        halves = random.uniform(0.25, 0.5) * side, random.uniform(0.2, 0.45) * side
        buildings.hall(world, Parcel(*world.line()[:3], *halves))
    else:
        _add_water_and_roads(world, kind)
    if random.random() < (0.5 if is_rocky or kind == "coast" else 0.03):
        terrain.add_crags()
    if random.random() < 0.25:
        power_lines.transmission_line(world)

    whole = Parcel(0, 0, random.uniform(0, math.pi), side / math.sqrt(2), side / math.sqrt(2))
    parcels = list(_divided(random, whole, covers, side))
    for parcel, cover in parcels:  # Buildings come first, since they move the ground.
        if cover in _BUILDERS:
            _BUILDERS[cover](world, parcel)
    vegetation = Vegetation(world)
    for parcel, cover in parcels:
        if cover in _BUILDERS:
            _furnish(world, vegetation, parcel, cover)
        elif cover in _PLANTERS:
            _PLANTERS[cover](vegetation, parcel)
        if cover == "fields":
            _border(world, vegetation, parcel)
    wired = random.choice([0, 0.15, 0.5, 1])  # the share of parcels that a line runs along
    for parcel, cover in parcels:
        if cover in ("fields", "houses", "old town", "scrub") and random.random() < wired:
            across = parcel.width * (random.uniform(-1, 1) if cover == "houses" else 1)
            route = Parcel(*parcel.to_world(0, across), *parcel[2:])
            power_lines.distribution_line(world, route)
    return world


def _add_water_and_roads(world: World, kind: str) -> None:
    random, is_gentle = world.random, kind in ("plain", "hills")
    if kind == "coast":
        return waters.sea(world, cliff=log_uniform(random, 6, 110))
    chosen = random.random() * (1 if is_gentle else 2.5)
    if chosen < 0.3:
        waters.river(world)
    elif chosen < 0.45:
        waters.lake(world)
    elif chosen < 0.5:
        waters.sea(world)
    elif chosen < 0.58 and kind == "plain":
        waters.ditches(world)
    elif chosen > 0.88 and is_gentle:
        bridges.overpass(world)
    for _ in range(random.poisson(1 if is_gentle else 0.6)):
        bridges.earthwork(world)


def _divided(
    random: np.random.Generator, parcel: Parcel, covers: Sequence[str], side: float
) -> Iterator[tuple[Parcel, str]]:
    """Halves a parcel until each part suits its cover, and leaves out those beyond the scene."""
    if max(abs(parcel.x), abs(parcel.y)) > side / 2 + math.hypot(parcel.length, parcel.width) / 2:
        return
    if parcel.width > parcel.length:
        parcel = Parcel(parcel.x, parcel.y, parcel.angle + math.pi / 2, parcel.width, parcel.length)
    if 2 * parcel.length < random.uniform(90, 300):
        covers = [covers[int(random.integers(len(covers)))]]
        if 2 * parcel.length < _LARGEST.get(covers[0], 120) * random.uniform(0.6, 1):
            yield parcel, covers[0]
            return
    first = parcel.length * random.uniform(0.35, 0.65)
    for along, length in (first - parcel.length, first), (first, parcel.length - first):
        part = Parcel(*parcel.to_world(along, 0), parcel.angle, length, parcel.width)
        yield from _divided(random, part, covers, side)


def _furnish(world: World, vegetation: Vegetation, parcel: Parcel, cover: str) -> None:
    """Adds the plants, vehicles and walls that lie between buildings."""
    random = world.random
    room = log_uniform(random, 90, 1200) * (1 if cover == "houses" else 2.5)
    vegetation.trees(*parcel.scatter(random, room), log_uniform(random, 5, 20))
    vegetation.bushes(*parcel.scatter(random, room / 3), log_uniform(random, 1, 3.5))
    if random.random() < 0.25:
        vegetation.clipped_trees(parcel)
    fixtures.street_furniture(world, parcel)
    along = np.arange(-parcel.length, parcel.length, 5.5)
    along = along[random.random(len(along)) < random.random()]
    fixtures.cars(world, *parcel.to_world(along, parcel.width - 1.2), parcel.angle)
    if cover in ("towers", "halls") and random.random() < 0.6:
        fixtures.car_park(world, parcel)
    else:
        fixtures.cars(world, *parcel.scatter(random, 700), parcel.angle)
    for _ in range(random.integers(2, 12) if cover == "houses" else random.integers(2)):
        share = random.uniform(0.2, 1)
        along, across = random.uniform(-1, 1, 2) * [parcel.length * (1 - share), parcel.width]
        x, y = parcel.to_world(along, across)
        turn = random.integers(2) * math.pi / 2
        _border(world, vegetation, Parcel(x, y, parcel.angle + turn, parcel.width * share, 0))


def _border(world: World, vegetation: Vegetation, parcel: Parcel) -> None:
    """A wall, a hedge or a row of trees, along one side."""
    random, piece = world.random, 1.5
    along = np.arange(-parcel.length, parcel.length, 2 * piece)
    x, y = world.vacant(*parcel.to_world(along, parcel.width))
    kind = random.choice(["wall", "hedge", "trees"], p=[0.35, 0.5, 0.15])
    if kind == "wall":
        fixtures.wall(world, x, y, parcel.angle, piece)
    elif kind == "hedge":
        vegetation.hedge(x, y, parcel.angle, piece)
    else:
        vegetation.trees(x[::2], y[::2], log_uniform(random, 6, 22))
