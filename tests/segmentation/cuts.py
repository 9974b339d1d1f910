"""Ways of cutting a cloud into files.

Each takes places [N, 2] in the unit square and a random generator, and gives each file's rows.
"""

import numpy as np


def _by(numbers):
    return [numbers == number for number in np.unique(numbers)]


def _along(places, random):
    """Distances from 0 to 1 in a random direction."""
    angle = random.uniform(0, 2 * np.pi)
    distances = places @ [np.cos(angle), np.sin(angle)]
    return (distances - distances.min()) / np.ptp(distances)


def grid(places, random):
    x, y = (places > random.uniform(0.2, 0.8, 2)).T
    return _by(x + 2 * y)


def strips(places, random):
    return _by(np.digitize(places[:, 0], [random.uniform(0.02, 0.1), random.uniform(0.3, 0.9)]))


def sliver(places, random):
    """One file has the land on both sides of it."""
    return _by(abs(_along(places, random) - 0.5) < random.uniform(0.002, 0.02))


def corner(places, random):
    return _by(places.sum(1) < random.uniform(0.1, 0.4))


def diagonal(places, random):
    return _by(np.digitize(_along(places, random), np.sort(random.uniform(0.2, 0.8, 2))))


def ell(places, random):
    return _by((places > random.uniform(0.1, 0.6, 2)).all(1))


def island(places, random):
    return _by(np.hypot(*(places - 0.5).T) < random.uniform(0.03, 0.4))


def overlapping(places, random):
    (x, y), width = (places - 0.5).T, random.uniform(0.02, 0.3)
    return [x < width, (x > -width) & (y < width), (x > -width) & (y > -width)]


def contained(places, random):
    return [np.ones(len(places), bool), corner(places, random)[1]]


CUTS = grid, strips, sliver, corner, diagonal, ell, island, overlapping, contained


def cut(how, points, random):
    places = points[:, :2] - points[:, :2].min(0)
    return [rows for rows in how(places / places.max(0), random) if rows.any()]
