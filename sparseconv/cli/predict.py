"""`sparseconv predict`."""

import argparse
import itertools
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from ..io import fields
from ..io.source import output_path
from ..notices import notice_once_each
from ..segmentation.classes import HIGH_NOISE, LOW_NOISE
from ..segmentation.data.clouds import CloudReader
from ..segmentation.model.network import Segmenter, tiling_of
from ..segmentation.model.store import load
from ..segmentation.prediction.code_mapping import CodeMapping
from ..segmentation.prediction.files import (
    CONFIDENCE,
    Job,
    notice_unknown_codes,
    open_for,
    predictor_for,
)
from ..segmentation.prediction.options import FIELDS, PredictOptions
from ..segmentation.tiling.catalog import notice_no_buffer
from ..segmentation.tiling.neighbours import Neighbours
from . import console, flags
from .batch import FILE_ERRORS, Batch, ending_together
from .console import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_and_files(parser)
    parser.add_argument("--out", required=True, help="a file, or a folder", **flags.FILES)
    flags.add_options(parser, FIELDS)
    flags.add_overwrite(parser, "files")


@ending_together()
def predict(
    model: Path,
    inputs: list[Path],
    out: Path,
    neighbours: bool,
    recursive: bool,
    device: str | None,
    overwrite: bool,
    **given: Any,
) -> int:
    """Returns how many files failed. One that fails does not stop the others."""
    segmenter = load(model).to(console.chosen_device(device))
    mapping = CodeMapping(segmenter, options := PredictOptions(**given))
    target_of = partial(output_path, las14=options.las14)
    batch = Batch(inputs, out, target_of, recursive, overwrite, options.columns, writes_labels=True)
    if out.suffix and not (
        len(inputs) > 1 or inputs[0].is_dir() or batch.is_one_file or out.is_dir()
    ):
        raise ValueError(f"--out {out} must be a point-cloud file, as out.laz is, or a folder")
    for source in batch.targets:
        batch.check_unique(source)

    def prepare(source: Path, target: Path) -> Job:
        job = Job(segmenter, source, target, mapping)
        batch.check_replaceable(target, source)
        _announce_fields(job, options)
        return job

    # Every file is checked before the first is labelled.
    if jobs := batch.run(prepare, batch.pending()):
        notice_once_each(remark for job in jobs.values() for remark in job.reader.remarks())
        _label(segmenter, mapping, batch, jobs, neighbours)
    return batch.finish("labelled")


def _label(
    model: Segmenter, mapping: CodeMapping, batch: Batch, jobs: dict[Path, Job], neighbours: bool
) -> None:
    # Every input gives a buffer, even one that is done or another process's: labels must not
    # depend on how the work was shared or interrupted.
    options = mapping.options
    clouds = dict(_opened(model, list(batch.targets) if neighbours else [], jobs, options))
    sources, positions = [*clouds], {source: at for at, source in enumerate(clouds)}
    waiting = [positions[source] for source in jobs if neighbours]
    batch.folder.mkdir(parents=True, exist_ok=True)
    predictor, numbers = predictor_for(model, mapping, batch.folder), itertools.count(1)

    def label(source: Path, target: Path) -> Counter[int]:
        job, title = jobs[source], f"{next(numbers)}/{len(jobs)} {source.name}"
        around = [sources[at] for at in survey.around(positions[source])] if neighbours else []
        _check_up_to_date(batch, source, [each for each in around if each not in jobs])
        buffer = survey.buffer_of(positions[source]) if neighbours else ()
        with console.reporting(title) as report:
            count = job.run(predictor, buffer, report)
        say(f"Wrote {count:,} labelled points to {target}")
        if options.mark_noise:
            low, high = job.marked[LOW_NOISE], job.marked[HIGH_NOISE]
            say(f"Found {low:,} points of low noise and {high:,} of high noise in it")
        return job.unknown

    survey = Neighbours(
        tiling_of(model), [*clouds.values()], waiting, batch.folder, options.one_survey
    )
    with closing(survey):
        unknown = batch.run(label, jobs)
    notice_unknown_codes(sum(unknown.values(), Counter[int]()))


def _check_up_to_date(batch: Batch, source: Path, neighbours: list[Path]) -> None:
    """Raises if neighbours were labelled before this file was there, or before it was repaired.

    The file is left unlabelled, so that every rerun fails until their labels are right.
    """
    status = source.stat()
    # A copy may keep an old mtime, and an archive may give one that is in the future.
    times = status.st_mtime_ns, status.st_ctime_ns
    changed = max((each for each in times if each <= time.time_ns()), default=0)
    outputs = (batch.targets[each] for each in neighbours if batch.is_done(each))
    if stale := [each for each in outputs if each.stat().st_mtime_ns <= changed]:
        advice = "" if any(map(batch.is_protected, stale)) else "give --overwrite, or "
        raise ValueError(
            f"{source} is newer than the labels of its neighbours, so they lack its buffer; "
            f"{advice}run again after removing {', '.join(map(str, stale))}"
        )


def _opened(
    model: Segmenter, sources: list[Path], jobs: dict[Path, Job], options: PredictOptions
) -> Iterator[tuple[Path, CloudReader]]:
    """Those that can be read. The others fail in the process whose share they are in."""
    for source in sources:
        try:
            cloud = jobs[source].reader if source in jobs else open_for(model, source, options)
        except FILE_ERRORS as error:
            notice_no_buffer(error)
        else:
            yield source, cloud


def _announce_fields(job: Job, options: PredictOptions) -> None:
    source, present = job.file.path, job.file.fields
    if options.label_field and job.field not in present:
        say(f"{source} has no field {job.field!r}, so that is added")
    if job.height and fields.find(present, job.height):
        say(f"{source} has a {job.height} field, and its copy gets new values in it")
    if job.probability and fields.find(present, job.probability):
        say(f"{source} has a {job.probability} field, and its copy gets new values in it")
    elif job.probability not in (None, options.probability_field, CONFIDENCE):
        say(f"{source} has a confidence field of whole numbers, so {job.probability} is added")
