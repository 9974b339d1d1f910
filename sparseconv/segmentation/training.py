"""Training on random crops, for a number of steps or of minutes."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..io import PointCloud
from .classes import UNLABELLED, to_labels
from .model import Segmenter
from .scene import INTENSITY, Scene

CROP_VOXELS = 56  # the side of a crop
CROPS_PER_STEP = 3
PEAK_RATE = 6e-3
WARM_UP = 0.04  # of the whole run
WEIGHT_DECAY = 0.05


class Step(NamedTuple):
    number: int
    progress: float  # from 0 to 1
    loss: float


class Crops:
    """Random crops of labelled clouds, each turned, mirrored and scaled at random."""

    def __init__(self, model: Segmenter, clouds: Sequence[PointCloud], seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._scenes = [Scene(cloud, model.voxel_size) for cloud in clouds]
        self._labels = [
            torch.from_numpy(to_labels(model.classes, cloud.attributes["classification"]))[s.order]
            for cloud, s in zip(clouds, self._scenes, strict=True)
        ]
        labels = range(len(model.classes))
        self._rows = [[(own == label).nonzero()[:, 0] for label in labels] for own in self._labels]
        counts = np.array([[len(rows) for rows in scene] for scene in self._rows])  # [scene, class]
        self.class_counts = counts.sum(0)
        if not self.class_counts.any():
            raise ValueError("no training point has a code of these classes; check --classes")
        # A class is the centre of a crop in proportion to the square root of its size.
        odds = (counts / np.sqrt(self.class_counts.clip(1))).ravel()
        self._odds = odds / odds.sum()

    def batch(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The points, features, sample indices and labels of one step."""
        crops = [self._crop() for _ in range(CROPS_PER_STEP)]
        points, features, labels = (torch.cat(parts) for parts in zip(*crops, strict=True))
        samples = torch.repeat_interleave(torch.tensor([len(crop[0]) for crop in crops]))
        return points, features, samples, labels

    def _crop(self) -> tuple[Tensor, Tensor, Tensor]:
        random = self._random
        choice = int(random.choice(len(self._odds), p=self._odds))
        index, label = divmod(choice, len(self.class_counts))
        scene, candidates = self._scenes[index], self._rows[index][label]
        anchor = scene.points[candidates[random.integers(len(candidates))]]
        low = anchor[:2].numpy() - random.uniform(0.25, 0.75, 2) * CROP_VOXELS
        rows = scene.rows_within(low.tolist(), (low + CROP_VOXELS).tolist())

        angle, mirror = random.uniform(0, 2 * math.pi), random.choice([-1, 1])
        cos, sin = math.cos(angle), math.sin(angle)
        turn = np.array([[cos, sin, 0], [-sin * mirror, cos * mirror, 0], [0, 0, 1]])
        points = (scene.points[rows] - anchor) @ torch.from_numpy(turn * random.uniform(0.85, 1.15))
        features = scene.features[rows]
        features[:, INTENSITY] *= random.uniform(0.8, 1.2)
        shift = torch.from_numpy(random.uniform(0, CROP_VOXELS, 3))
        return points + shift, features, self._labels[index][rows]


def train(model: Segmenter, crops: Crops, *, steps: int | None, minutes: float) -> Iterator[Step]:
    """Trains for `steps` or, if that is None, for `minutes`. Yields after each step."""
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
    share = torch.from_numpy(crops.class_counts / crops.class_counts.sum()).float()
    class_weights = (share + 0.02).pow(-0.25)
    model.train()
    start, number, progress = time.monotonic(), 0, 0.0
    while progress < 1:
        warmth = min(1, 0.1 + progress / WARM_UP)
        optimizer.param_groups[0]["lr"] = PEAK_RATE * warmth * (1 - progress)
        *inputs, labels = crops.batch()
        loss = torch.nn.functional.cross_entropy(
            model(*inputs), labels, class_weights, ignore_index=UNLABELLED
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        number += 1
        progress = number / steps if steps else (time.monotonic() - start) / (60 * minutes)
        yield Step(number, min(progress, 1), loss.item())
    model.eval()
