"""What `sparseconv train`, `predict` and `demo` do and print."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn

from .. import io
from ..io.files import SUFFIXES, find_clouds
from ..io.las import LasFile
from . import synthetic, training
from .classes import UNLABELLED, Class, check_classes, classes_found, to_codes, to_labels
from .metrics import Scores
from .model import SETTINGS, Segmenter, holds_model, load, save
from .prediction import predict


def train_command(
    inputs: list[Path],
    val: list[Path],
    classes: list[str],
    voxel_size: float,
    minutes: float,
    steps: int | None,
    seed: int,
    out: Path,
    overwrite: bool,
) -> None:
    # Whatever can fail is tried before the training, so that none of it is lost.
    named = [Class.parse(text) for text in classes]
    if named:
        check_classes(named)
    if holds_model(out) and not overwrite:
        raise FileExistsError(f"{out} already holds a model; pass --overwrite to replace it")
    _check_writable(out)
    val = find_clouds(val)
    scored = {path.resolve() for path in val}
    inputs = [path for path in find_clouds(inputs) if path.resolve() not in scored]
    if not inputs:
        raise ValueError("every training file is also a --val file, and those are not trained on")
    clouds, held_out = _read_labelled(inputs), _read_labelled(val)
    chosen = named or classes_found(cloud.attributes["classification"] for cloud in clouds)
    if held_out and all((_truth(chosen, cloud) == UNLABELLED).all() for cloud in held_out):
        raise ValueError("no point of the --val files has a code of these classes")

    model = _fit(chosen, voxel_size, clouds, seed, steps, minutes)
    save(model, out)
    say(f"Saved the model in {out}")
    say("Scores on the --val files:" if held_out else "Scores on the training files (no --val):")
    _report(chosen, ((_truth(chosen, c), predict(model, c)) for c in held_out or clouds))


def predict_command(model: Path, input: Path, out: Path, overwrite: bool) -> None:
    segmenter = load(model)
    sources = find_clouds([input])
    into_folder = input.is_dir() or out.is_dir()
    if into_folder == (out.suffix.lower() in SUFFIXES) and not out.is_dir():
        wanted = "a folder, since the input is one" if into_folder else "a .las or .laz file"
        raise ValueError(f"--out {out} must be {wanted}")
    jobs = [(source, out / source.name if into_folder else out) for source in sources]
    for source, target in jobs:
        if target.exists() and target.samefile(source):
            raise ValueError(f"{target} is the input itself; give --out another name")
        if target.exists() and not overwrite:
            raise FileExistsError(f"{target} already exists; pass --overwrite to replace it")
        _check_writable(target.parent)

    for source, target in jobs:
        file = LasFile(source)
        file.check_writable()
        for name, (code, *_) in segmenter.classes:
            if code > file.highest_code:
                raise ValueError(
                    f"class {name} is written as code {code}, but the point format of {source} "
                    f"holds codes up to {file.highest_code}; put a lower code first for that class "
                    f"in {model / SETTINGS}"
                )
        labels = predict(segmenter, file.cloud())
        target.parent.mkdir(parents=True, exist_ok=True)
        file.write(target, to_codes(segmenter.classes, labels))
        say(f"Wrote {len(labels):,} labelled points to {target}")


def demo_command(minutes: float, steps: int | None, out: Path) -> None:
    from .picture import save_comparison  # matplotlib takes a second to import.

    if out.suffix.lower() != ".png":
        raise ValueError(f"--out {out} must be a .png file")
    _check_writable(out.parent)
    say("This demo's data is synthetic: generated hills, houses, trees and cars, not a real scan.")
    classes = synthetic.CLASSES
    unseen, *clouds = (synthetic.survey(seed) for seed in range(5))
    model = _fit(classes, 0.5, clouds, 0, steps, minutes)
    panels = {"Truth": _truth(classes, unseen), "Prediction": predict(model, unseen)}
    say("Scores on a synthetic scene that the model has not seen:")
    _report(classes, [(panels["Truth"], panels["Prediction"])])
    out.parent.mkdir(parents=True, exist_ok=True)
    title = "A synthetic survey that the model has not seen"
    save_comparison(out, title, unseen.points, panels, [known.name for known in classes])
    say(f"Saved a picture of truth beside prediction in {out}")


def say(text: str) -> None:
    print(printable(text), flush=True)


def printable(text: str) -> str:
    """With control characters spelt out, so that a file's name cannot command the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _fit(
    classes: Sequence[Class],
    voxel_size: float,
    clouds: Sequence[io.PointCloud],
    seed: int,
    steps: int | None,
    minutes: float,
) -> Segmenter:
    torch.manual_seed(seed)
    model = Segmenter(classes, voxel_size)
    crops = training.Crops(model, clouds, seed)
    total = sum(len(cloud.points) for cloud in clouds)
    say(f"Training on {total:,} points in {len(clouds)} cloud(s), with voxels of {voxel_size:g}")
    if total > crops.class_counts.sum():
        say(f"{total - crops.class_counts.sum():,} points are in no class, and are not learnt from")
    for known, count in zip(classes, crops.class_counts, strict=True):
        if count == 0:
            say(f"No training point is in class {known.name}, so it cannot be learnt")

    columns = *Progress.get_default_columns()[1:3], TimeElapsedColumn()
    with Progress(*columns, TextColumn("{task.description}"), refresh_per_second=2) as bar:
        task, loss = bar.add_task("", total=1), 0.0
        for step in training.train(model, crops, steps=steps, minutes=minutes):
            loss += (step.loss - loss) / min(step.number, 20)
            status = f"step {step.number}, loss {loss:.3f}"
            bar.update(task, completed=step.progress, description=status)
    return model


def _report(
    classes: Sequence[Class], results: Iterable[tuple[NDArray[np.int64], NDArray[np.int64]]]
) -> None:
    scores = Scores(classes)
    for truth, predicted in results:
        scores.add(truth, predicted)
    Console().print(scores.table())
    say(scores.summary())


def _truth(classes: Sequence[Class], cloud: io.PointCloud) -> NDArray[np.int64]:
    return to_labels(classes, cloud.attributes["classification"])


def _read_labelled(paths: list[Path]) -> list[io.PointCloud]:
    clouds = []
    for path in paths:
        cloud = io.read(path)
        if len(cloud.points):
            clouds.append(cloud)
        else:
            say(f"Leaving out {path}, which has no points")
    if paths and not clouds:
        raise ValueError(f"there are no points in {', '.join(map(str, paths))}")
    return clouds


def _check_writable(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise OSError(f"cannot write in {folder}: {existing} is not a folder that you may write in")
