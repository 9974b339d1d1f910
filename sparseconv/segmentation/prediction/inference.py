"""Running a model over a cloud of any size, a tile at a time."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ... import checks
from ...fusion.fusing import fuse
from ...notices import notice
from ..augment import rotation
from ..classes import UNLABELLED
from ..data.clouds import CloudReader, Records, Watcher, take
from ..model.network import Segmenter, scores_at, tiling_of
from ..tiling.tiles import Tile, Tiles
from .ground import heights_over_ground
from .noise import noise_among
from .options import MAX_VOTES, PredictOptions

_FAMILIAR = 6  # A density within this factor of the training files' needs no notice.
_PERIOD = 2**16  # in voxels. A shift by this meets every level's grid in the same way.

Report = Callable[[str, int, int | None], None]  # a stage, its points so far, and their total
IsGround = Callable[[Records, NDArray[np.int64]], NDArray[np.bool_]]  # of records with these labels


def no_report(stage: str, done: int, total: int | None) -> None:
    pass


class Prediction(NamedTuple):
    """Some of a cloud's points. One that was marked as noise has no label and no probability."""

    records: Records
    labels: NDArray[np.int64]
    probabilities: NDArray[np.float32]
    noise: NDArray[np.uint8]  # its code, or zero
    heights: NDArray[np.float64] | None  # over the ground, in the records' unit


class Predictor:
    """A model, fused once for many clouds.

    Args:
        folder: whose disk holds a cloud while it is labelled.
        is_ground: if heights are wanted, says which points they are measured from.
    """

    def __init__(
        self,
        model: Segmenter,
        options: PredictOptions,
        folder: Path | None = None,
        is_ground: IsGround | None = None,
    ) -> None:
        self._votes = checks.integer("votes", options.votes, 1, MAX_VOTES)
        with warnings.catch_warnings(record=True) as skipped:
            warnings.simplefilter("always", UserWarning)
            self._model = fuse(model, precision=options.precision)
        for warning in skipped:
            notice(str(warning.message))
        self._tiling = tiling_of(model)
        self._mark_noise, self._folder, self._is_ground = options.mark_noise, folder, is_ground

    def label(
        self,
        reader: CloudReader,
        buffer: Iterable[Records] = (),
        report: Report = no_report,
        watcher: Watcher | None = None,
    ) -> Iterator[Prediction]:
        """Reads a cloud, and labels each of its records once, with `buffer` as more context."""
        with self._tiling.tiles(reader, self._folder) as tiles:
            done = 0
            for records in reader.chunks(watcher):
                tiles.add(records)
                report("reading", reader.rows, None)
            for records in buffer if tiles.count else ():
                tiles.add(records, own=False)
            if self._model.spec.is_metric and tiles.count:
                _notice_domain_shift(self._model, reader, tiles.density())
            for labelled in self._labelled(reader, tiles):
                yield labelled
                done += len(labelled.records)
                report("labelling", done, tiles.count)
        reader.drop_sample()

    def label_part(self, reader: CloudReader, records: Records) -> Iterator[Prediction]:
        """For records that were read before."""
        with self._tiling.tiles(reader, self._folder) as tiles:
            tiles.add(records)
            yield from self._labelled(reader, tiles)

    def _labelled(self, reader: CloudReader, tiles: Tiles) -> Iterator[Prediction]:
        for tile in tiles:
            # The buffer's ground counts for heights, so then that is labelled too.
            rows = np.arange(len(tile.records)) if self._is_ground else tile.wanted
            labels, probabilities, noise = self._results(reader, tile, rows)
            levels = self._ground_levels(reader, tile.records, labels)
            for records, index in tile.members:
                index = tile.wanted[index] if self._is_ground else index
                heights = None if levels is None else records["points"][:, 2] - levels[index]
                yield Prediction(
                    records, labels[index], probabilities[index], noise[index], heights
                )

    def _ground_levels(
        self, reader: CloudReader, records: Records, labels: NDArray[np.int64]
    ) -> NDArray[np.float64] | None:
        if self._is_ground is None:
            return None
        is_ground = torch.from_numpy(self._is_ground(records, labels))
        heights = heights_over_ground(self._tiling.in_voxels(reader, records), is_ground)
        return records["points"][:, 2] - heights * self._model.voxel_size

    def _results(
        self, reader: CloudReader, tile: Tile, rows: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], NDArray[np.float32], NDArray[np.uint8]]:
        """The label, the probability and the noise code of these rows of its records."""
        records = tile.records
        noise = np.zeros(len(rows), np.uint8)
        if self._mark_noise:  # The model does not see what is marked.
            marks = noise_among(self._tiling.in_voxels(reader, records))
            noise, is_clean = marks[rows], marks == 0
            records = take(records, np.flatnonzero(is_clean))
            rows = (is_clean.cumsum() - 1)[rows[noise == 0]]
        labels, probabilities = np.full(len(noise), UNLABELLED), np.zeros(len(noise), np.float32)
        if len(rows):
            best = self._probabilities(reader, records, tile.minimum_z, rows).max(0)
            labels[noise == 0] = best.indices.cpu().numpy()
            probabilities[noise == 0] = best.values.cpu().numpy()
        return labels, probabilities, noise

    @torch.inference_mode()
    def _probabilities(
        self,
        reader: CloudReader,
        records: Records,
        minimum_z: Records | None,
        rows: NDArray[np.int64],
    ) -> torch.Tensor:
        """[classes, rows], averaged over rotations of the cloud as test-time augmentation."""
        model, votes = self._model, self._votes
        device = next(model.parameters()).device
        points, features = (part.to(device) for part in model.describe(reader, records, minimum_z))
        wanted, total = torch.from_numpy(rows).to(device), torch.zeros((), device=device)
        for vote in range(votes):
            turned = points
            if vote:  # Each rotation is also shifted in z against the voxel grid.
                turned = points @ rotation(2 * math.pi * vote / votes).to(device)
                turned += 16 * vote / (votes + 0.5)
            turned = turned - turned[0].div(_PERIOD).round() * _PERIOD  # so that sites fit int32
            blocks = scores_at(model, turned, features, wanted)
            total = total + torch.cat([_softmax(scores, reader) for scores in blocks], 1)
        return total / votes


def _softmax(scores: torch.Tensor, reader: CloudReader) -> torch.Tensor:
    """[classes, rows], from scores [rows, classes]."""
    if not scores.sum().isfinite():
        raise ValueError(
            f"{reader.name}: the model gives scores that are not finite, so its weights are "
            "damaged or its training diverged"
        )
    return scores.T.contiguous().softmax(0)


def _notice_domain_shift(model: Segmenter, reader: CloudReader, density: float | None) -> None:
    low, high = model.density or (0, math.inf)
    if density is not None and not low / _FAMILIAR <= density <= high * _FAMILIAR:
        notice(
            f"{reader.name}: it has {density:.3g} points a square metre, and the model learnt "
            f"from {low:g} to {high:g}, so its labels may be poor; check them, and the unit"
        )
    for name, values in zip(
        model.attributes[: model.scaled], reader.sample["values"].T, strict=False
    ):
        values = values[:: len(values) // 4096 + 1]
        usual = float(np.median(values[np.isfinite(values)])) if np.isfinite(values).any() else 0
        low, high = model.ranges.get(name, (0, math.inf))
        slack = (high - low) / 2 if name in model.ranges else 0
        if not low - slack <= usual <= high + slack:
            learnt = f"{low:.4g} to {high:.4g}" if name in model.ranges else "positive values"
            notice(
                f"{reader.name}: its {name} is about {usual:.4g}; the model learnt from {learnt}"
            )
