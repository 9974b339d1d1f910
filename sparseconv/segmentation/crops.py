"""Training batches: random crops, from a few clouds at a time."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import augment
from .census import BLOCK_VOXELS, PART_POINTS, Census
from .classes import to_labels
from .clouds import Cloud, Columns, random_part, take
from .model import Segmenter
from .settings import Settings

HELD_POINTS = 4_000_000  # about how many are in memory at once
_CROP_POINTS = 200_000  # A denser crop is thinned to this.
_POINTS_PER_COLUMN = 5  # of a crop, roughly, at the default voxel size
_USES = 3  # how often a point is trained on before its file makes way, to repay reading it
_GAIN = 0.25

_log = logging.getLogger(__name__)


class Batch(NamedTuple):
    """`model(points, features, samples)` scores the points. A label of -1 is to be ignored."""

    points: Tensor
    features: Tensor
    samples: Tensor
    labels: Tensor


class _Scene:
    """A cloud or a part of one, described, with its rows sorted along x for quick cropping."""

    def __init__(self, model: Segmenter, columns: Columns, limit: int, seed: list[int]) -> None:
        records = random_part(columns, limit, BLOCK_VOXELS * model.voxel_size, seed)
        records = take(records, records["points"][:, 0].argsort(kind="stable"))
        self.is_whole, labels = len(records) < limit, to_labels(model.classes, records["code"])
        self.rows = [np.flatnonzero(labels == label) for label in range(len(model.classes))]
        self.is_labelled = any(map(len, self.rows))
        if self.is_labelled:
            self.labels = torch.from_numpy(labels)
            self.points, self.features = model.describe(columns, records)
            self._x, self._y = self.points[:, :2].T.contiguous().numpy()

    def around(
        self, label: int, side: float, slack: float, random: np.random.Generator
    ) -> tuple[Tensor, NDArray[np.int64]]:
        """A square around a random point of a class: its points from that one, and their rows."""
        anchor = random.choice(self.rows[label])
        x, y = self.points[anchor, :2].numpy() - random.uniform(0.5 - slack, 0.5 + slack, 2) * side
        first, last = self._x.searchsorted([x, x + side])
        rows = first + np.flatnonzero((self._y[first:last] >= y) & (self._y[first:last] < y + side))
        if len(rows) > _CROP_POINTS:
            rows = np.union1d(random.choice(rows, _CROP_POINTS, replace=False), [anchor])
        return self.points.index_select(0, torch.from_numpy(rows)) - self.points[anchor], rows


class Crops:
    """`crops[step]` is that step's batch, whatever was asked for before it.

    Files are read as they are needed. Each stays in memory for some steps, among a few others.

    Args:
        rank: gives each process of a distributed run other crops.
    """

    def __init__(
        self,
        model: Segmenter,
        clouds: Sequence[Cloud],
        settings: Settings | None = None,
        *,
        rank: int = 0,
        census: Census | None = None,
    ) -> None:
        self._model, self._clouds, self._settings = model, clouds, settings or Settings()
        census = census or Census(clouds, self._settings, model.attributes)
        self.class_counts = np.array(
            [sum(census.codes[code] for code in known.codes) for known in model.classes]
        )
        if not self.class_counts.any():
            raise ValueError("no training point has a code of these classes; check --classes")
        usual = np.minimum(census.sizes, PART_POINTS).mean()
        per_step = self._settings.crops * self._settings.crop_size**2 * _POINTS_PER_COLUMN
        self._width = int(min(len(clouds), max(2, HELD_POINTS // usual)))
        self._limit = min(PART_POINTS, 4 * HELD_POINTS // self._width)
        self._stay = int(max(_USES * usual, np.mean(census.sizes) / 2) // per_step) + 1
        self._seed = [self._settings.seed, rank]
        self._held: dict[tuple[int, int | None], _Scene] = {}
        self._damaged: set[int] = set()

    def __getitem__(self, step: int) -> Batch:
        scenes = self._scenes(step // self._stay)
        counts = np.array([[len(rows) for rows in scene.rows] for scene in scenes])
        random = np.random.default_rng([*self._seed, 0, step])
        crops = [self._crop(scenes, counts, random) for _ in range(self._settings.crops)]
        points, features, labels = (torch.cat(parts) for parts in zip(*crops, strict=True))
        samples = torch.repeat_interleave(torch.tensor([len(crop[0]) for crop in crops]))
        return Batch(points, features, samples, labels)

    def _scenes(self, first: int) -> list[_Scene]:
        """The window from `first` on an endless list of visits, which passes each file in turn."""
        held: dict[tuple[int, int | None], _Scene] = {}
        count, visit = len(self._clouds), first
        # Files with no labelled point take no place in it.
        while len(held) < self._width and visit < first + 2 * count:
            lap, place = divmod(visit, count)
            order = np.random.default_rng([*self._seed, 1, lap * (count > self._width)])
            index, visit = int(order.permutation(count)[place]), visit + 1
            scene = self._held.get((index, None)) or self._held.get((index, visit))
            if index in self._damaged:
                continue
            if scene is None:
                inputs = self._model.attributes, True, self._settings.label_field
                try:
                    columns = Columns(self._clouds[index], *inputs)
                    scene = _Scene(self._model, columns, self._limit, [*self._seed, 2, visit])
                except ValueError as error:  # The census read only some, and hours may be at stake.
                    _log.warning("Not training on a file: %s", ascii(str(error))[1:-1])
                    self._damaged.add(index)
                    continue
            key = index, None if scene.is_whole else visit
            self._held[key] = scene
            if scene.is_labelled:
                held[key] = scene
        self._held = {k: s for k, s in self._held.items() if k in held or not s.is_labelled}
        if not held:
            raise ValueError("no training point has a code of these classes; check --classes")
        return list(held.values())

    def _crop(
        self, scenes: list[_Scene], counts: NDArray[np.int64], random: np.random.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        settings, side = self._settings, self._settings.crop_size

        def cut(power: float, side: float, slack: float) -> tuple[Tensor, ...]:
            """Its centre's class is picked in proportion to this power of the class's size."""
            odds = (counts * counts.sum(0).clip(1) ** (power - 1.0)).ravel()
            index, label = divmod(random.choice(len(odds), p=odds / odds.sum()), counts.shape[1])
            points, rows = scenes[index].around(label, side, slack, random)
            return points, *_rows(
                torch.from_numpy(rows), scenes[index].features, scenes[index].labels
            )

        points, features, labels = cut(0.5, side, 0.25)
        for _ in range(settings.mix):
            radius = random.uniform(0.1, 0.2) * side
            square = cut(-1, 2 * radius, 0)
            patch, *rest = _rows((square[0][:, :2].norm(dim=1) < radius).nonzero()[:, 0], *square)
            kept, patch = augment.paste(
                points, augment.turn(patch, random, settings.scale), random, radius
            )
            joined = zip(_rows(kept, points, features, labels), (patch, *rest), strict=True)
            points, features, labels = (torch.cat(pair) for pair in joined)

        draws = random.random(len(points))
        kept = torch.from_numpy(
            np.flatnonzero(draws >= draws.max() * random.uniform(0, settings.thinning))
        )
        points, features, labels = _rows(kept, points, features, labels)
        points = augment.turn(points, random, settings.scale)
        if settings.elastic and random.random() < 0.5:
            points = augment.elastic(points, random, settings.elastic, side / 5)
        points = augment.jitter(points, random, settings.jitter)
        gains = random.uniform(1 - _GAIN, 1 + _GAIN, self._model.scaled)
        self._model.brighten(features, torch.from_numpy(gains).float())
        features += torch.from_numpy(random.normal(0, settings.drift, features.shape[1])).float()
        return points + torch.from_numpy(random.uniform(0, 64, 3)), features, labels


def _rows(rows: Tensor, *tensors: Tensor) -> list[Tensor]:
    return [tensor.index_select(0, rows) for tensor in tensors]
