"""Labelling and scoring clouds, a tile at a time."""

import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import checks
from ..io import fields
from ..io.files import destination
from ..io.kitti import label_paths
from ..io.source import Source, open_cloud
from ..nn.fusing import fuse
from .augment import rotation
from .classes import UNLABELLED, to_labels, written_codes
from .clouds import Cloud, Columns, Records, take
from .metrics import Scores
from .model import Segmenter, scores_at
from .tiles import Tiles

CONFIDENCE = "confidence"
MAX_VOTES = 360

Report = Callable[[str, int, int | None], None]  # a stage, its points so far, and their total


def _quietly(stage: str, done: int, total: int | None) -> None:
    pass


def predict(model: Segmenter, cloud: Cloud, *, votes: int = 1) -> NDArray[np.int64]:
    """Each point's position among the model's classes, or -1 for a point that is not finite.

    Args:
        votes: how many rotations of the cloud to average over.
    """
    columns = Columns(cloud, model.attributes)
    found = [(own["row"].copy(), labels) for own, labels, _ in _labelled(model, columns, votes)]
    result = np.full(columns.rows, UNLABELLED)
    for rows, labels in found:
        result[rows] = labels
    return result


def evaluate(
    model: Segmenter,
    clouds: Iterable[Cloud],
    *,
    votes: int = 1,
    label_field: str | None = None,
    report: Report = _quietly,
) -> Scores:
    """Scores the model on every point whose code is in one of its classes."""
    scores = Scores(model.classes)
    for columns in [Columns(cloud, model.attributes, True, label_field) for cloud in clouds]:
        for own, labels, _ in _labelled(model, columns, votes, report):
            scores.add(to_labels(model.classes, own["code"]), labels)
        columns.sample = columns.sample[:0].copy()
    if not scores.confusion.any():
        raise ValueError("no point to be scored has a code of the model's classes")
    return scores


def predict_file(
    model: Segmenter,
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    votes: int = 1,
    confidence: bool = False,
    label_field: str | None = None,
    overwrite: bool = False,
    report: Report = _quietly,
    probability_field: str | None = None,
) -> int:
    """Writes `source` again as `target`, with each point's class code. Returns the points' count.

    Args:
        confidence: also write the chosen class's probability, in a field of that name. If the
            file has one that cannot hold it, the new field is `class_confidence`.
        probability_field: write that probability, in this field.
        label_field: where the codes go. By default, in the field with a usual name.
    """
    target = destination(target)
    if target.exists() and not overwrite:
        raise FileExistsError(f"{target} already exists; pass overwrite=True to replace it")
    wanted = probability_field or confidence
    file, field, chance = prepared(model, Path(source), target, wanted, label_field)
    target.parent.mkdir(parents=True, exist_ok=True)
    columns, codes = Columns(file, model.attributes), written_codes(model.classes)
    types = {field: codes.dtype} | ({chance: np.dtype(np.float32)} if chance else {})
    results: dict[str, NDArray[Any]] = {}
    for own, labels, probabilities in _labelled(model, columns, votes, report, target.parent):
        results = results or _on_disk(types, columns.rows, target.parent)
        results[field][own["row"]] = codes[labels]
        if chance:
            results[chance][own["row"]] = probabilities
    report("writing", 0, None)
    file.rewrite(target, results or _on_disk(types, columns.rows, target.parent))
    return columns.rows


def prepared(
    model: Segmenter, source: Path, target: Path, confidence: bool | str, label_field: str | None
) -> tuple[Source, str, str | None]:
    """The opened file, the field for its codes, and any for their probabilities.

    It raises for what would fail after the work. `confidence` may name its field.
    """
    if target.exists() and target.samefile(source):
        raise ValueError(f"{target} is the input itself; give the output another name")
    if source.suffix.lower() == ".bin" and target.resolve() in map(
        Path.resolve, label_paths(source)
    ):
        raise ValueError(f"{target} would be read as the true labels of {source}; write elsewhere")
    file = open_cloud(source)
    Columns(file, model.attributes)
    field = file.label_field(label_field)
    highest = written_codes(model.classes).max(keepdims=True)
    chance = CONFIDENCE if confidence is True else confidence or None
    if chance and fields.find([field], chance):
        raise ValueError(f"the classes and their probabilities cannot both go in {field!r}")
    try:
        file.check_output(target, {field: highest} | ({chance: _HALF} if chance else {}))
    except ValueError:
        if confidence is not True or not fields.find(file.fields, CONFIDENCE):
            raise
        return prepared(model, source, target, _SECOND_CONFIDENCE, label_field)
    return file, field, chance


_SECOND_CONFIDENCE = "class_confidence"  # for a file whose own field holds whole numbers
_HALF = np.array([0.5], np.float32)


def _labelled(
    model: Segmenter,
    columns: Columns,
    votes: int,
    report: Report = _quietly,
    folder: Path | None = None,
) -> Iterator[tuple[Records, NDArray[np.int64], NDArray[np.float32]]]:
    """Each tile's own records, with their labels and those labels' probabilities."""
    checks.integer("votes", votes, 1, MAX_VOTES)
    margin = 3 * max(8, 2 ** (len(model.channels) - 1)) * model.voxel_size  # three coarsest voxels
    done, fused = 0, fuse(model)
    with tempfile.TemporaryFile(dir=folder) as file:  # It has no name, so it is never left behind.
        tiles = Tiles(columns, margin, file, lambda: report("reading", columns.rows, None))
        for records, own in tiles:
            rows = np.flatnonzero(own)
            best = _probabilities(fused, columns, records, rows, votes).max(0)
            yield take(records, rows), best.indices.cpu().numpy(), best.values.cpu().numpy()
            done += len(rows)
            report("labelling", done, tiles.count)


@torch.inference_mode()
def _probabilities(
    model: Segmenter, columns: Columns, records: Records, rows: NDArray[np.int64], votes: int
) -> torch.Tensor:
    """[classes, rows]."""
    device = next(model.parameters()).device
    points, features = (part.to(device) for part in model.describe(columns, records))
    wanted, total = torch.from_numpy(rows).to(device), torch.zeros((), device=device)
    for vote in range(votes):
        turned = points
        if vote:  # Each also meets the voxel grid at another height.
            turned = points @ rotation(2 * math.pi * vote / votes).to(device) + 16 * vote / (
                votes + 0.5
            )
        blocks = scores_at(model, turned, features, wanted)
        total = total + torch.cat([scores.T.contiguous().softmax(0) for scores in blocks], 1)
    return total / votes


def _on_disk(types: dict[str, np.dtype[Any]], rows: int, folder: Path) -> dict[str, NDArray[Any]]:
    """Columns of zeros that the system may page out."""
    columns = {}
    for name, dtype in types.items():
        with tempfile.TemporaryFile(dir=folder) as file:
            if rows:  # Reserved now, or a full disk would end the process at a later write.
                for _ in range(0, rows * dtype.itemsize, 2**20):
                    file.write(bytes(2**20))
            columns[name] = np.memmap(file, dtype, "r+", shape=rows) if rows else np.empty(0, dtype)
    return columns
