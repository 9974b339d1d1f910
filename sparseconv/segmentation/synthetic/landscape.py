"""Dividing a simulated landscape into plots, and filling each."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from . import buildings, fixtures
from .plants import Flora
from .terrain import Terrain, spread
from .world import Plot, World

_BUILDERS = {
    "houses": buildings.houses,
    "old town": buildings.old_town,
    "towers": buildings.towers,
    "halls": buildings.hall,
}
COVERS = ("bare", "fields", "scrub", "forest", *_BUILDERS)
_LARGEST = {"old town": 70, "houses": 110, "towers": 120, "halls": 260}  # a plot's side, in metres


def landscape(random: np.random.Generator, side: float, kind: str, covers: Sequence[str]) -> World:
    world = World(random, terrain := Terrain(random, side, kind))
    is_rocky = kind in ("mountains", "cliffs")
    # Much real ground is as smooth as any roof, so that must not tell the two apart.
    terrain.roughen(spread(random, 0.03, 0.35) if is_rocky else spread(random, 0.0005, 0.07))
    for _ in range(random.poisson(0.4 if is_rocky else 1.2)):
        fixtures.earthwork(world)
    if random.random() < 0.15:
        terrain.water = float(np.quantile(terrain.heights[::4, ::4], random.uniform(0.03, 0.3)))

    whole = Plot(0, 0, random.uniform(0, math.pi), side / math.sqrt(2), side / math.sqrt(2))
    plots = list(_divided(random, whole, covers, side))
    for plot, cover in plots:  # Buildings come first, since they move the ground.
        if cover in _BUILDERS:
            _BUILDERS[cover](world, plot)
    flora = Flora(world)
    for plot, cover in plots:
        if cover in _BUILDERS:
            _furnish(world, flora, plot, cover)
        elif cover != "bare":
            {"fields": flora.field, "scrub": flora.scrub, "forest": flora.forest}[cover](plot)
        if cover == "fields":
            _border(world, flora, plot)
    if random.random() < 0.2:
        fixtures.power_line(world)
    return world


def _divided(
    random: np.random.Generator, plot: Plot, covers: Sequence[str], side: float
) -> Iterator[tuple[Plot, str]]:
    """Halves a plot until each part suits its cover, and leaves out those beyond the scene."""
    if max(abs(plot.x), abs(plot.y)) > side / 2 + math.hypot(plot.length, plot.width) / 2:
        return
    if plot.width > plot.length:
        plot = Plot(plot.x, plot.y, plot.angle + math.pi / 2, plot.width, plot.length)
    if 2 * plot.length < random.uniform(90, 300):
        covers = [covers[int(random.integers(len(covers)))]]
        if 2 * plot.length < _LARGEST.get(covers[0], 120) * random.uniform(0.6, 1):
            yield plot, covers[0]
            return
    first = plot.length * random.uniform(0.35, 0.65)
    for along, length in (first - plot.length, first), (first, plot.length - first):
        part = Plot(*plot.place(along, 0), plot.angle, length, plot.width)
        yield from _divided(random, part, covers, side)


def _furnish(world: World, flora: Flora, plot: Plot, cover: str) -> None:
    """What lies between buildings."""
    random = world.random
    room = spread(random, 90, 1200) * (1 if cover == "houses" else 2.5)
    flora.trees(*plot.scatter(random, room), spread(random, 5, 20))
    flora.bushes(*plot.scatter(random, room / 3), spread(random, 1, 3.5))
    fixtures.clutter(world, plot)
    along = np.arange(-plot.length, plot.length, 5.5)
    along = along[random.random(len(along)) < random.random()]
    fixtures.cars(world, *plot.place(along, plot.width - 1.2), plot.angle)
    if cover in ("towers", "halls") and random.random() < 0.6:
        fixtures.car_park(world, plot)
    else:
        fixtures.cars(world, *plot.scatter(random, 700), plot.angle)
    for _ in range(random.integers(2, 12) if cover == "houses" else random.integers(2)):
        share = random.uniform(0.2, 1)
        x, y = plot.place(*random.uniform(-1, 1, 2) * [plot.length * (1 - share), plot.width])
        turn = random.integers(2) * math.pi / 2
        _border(world, flora, Plot(x, y, plot.angle + turn, plot.width * share, 0))


def _border(world: World, flora: Flora, plot: Plot) -> None:
    """A wall, a hedge or a row of trees, along one side."""
    random, piece = world.random, 1.5
    x, y = world.free(*plot.place(np.arange(-plot.length, plot.length, 2 * piece), plot.width))
    kind = random.choice(["wall", "hedge", "trees"], p=[0.35, 0.5, 0.15])
    if kind == "wall":
        fixtures.wall(world, x, y, plot.angle, piece)
    elif kind == "hedge":
        flora.hedge(x, y, plot.angle, piece)
    else:
        flora.trees(x[::2], y[::2], spread(random, 6, 22))
