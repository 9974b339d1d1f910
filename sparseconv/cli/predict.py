"""`sparseconv predict`."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from ..io import fields
from ..io.source import output_name
from ..notices import notice_once_each
from ..segmentation.classes import HIGH_NOISE, LOW_NOISE
from ..segmentation.data.clouds import CloudReader
from ..segmentation.model.network import Segmenter, tiling_of
from ..segmentation.model.store import load
from ..segmentation.prediction.code_mapping import CodeMapping, Options
from ..segmentation.prediction.files import (
    CONFIDENCE,
    Job,
    notice_unknown_codes,
    open_for,
    predictor_for,
)
from ..segmentation.tiling.catalog import notice_no_buffer
from ..segmentation.tiling.neighbours import Neighbours
from . import batch, console
from .console import say


@batch.ending_together()
def predict(
    model: Path,
    inputs: list[Path],
    out: Path,
    votes: int,
    confidence: bool,
    probability_field: str | None,
    neighbours: bool,
    one_survey: bool,
    recursive: bool,
    device: str | None,
    overwrite: bool,
    precision: str,
    **flags: Any,
) -> int:
    """Returns how many files failed. One that fails does not stop the others."""
    segmenter = load(model).to(console.chosen_device(device))
    options = Options(confidence=probability_field or confidence, **flags)
    mapping = CodeMapping(segmenter, options)
    folder, targets = _targets(inputs, out, recursive)
    work = batch.Batch(targets, inputs, recursive, overwrite, options.columns)
    jobs = dict[Path, Job]()
    for source in targets:
        work.check_unique(source)
    for source in work.share:  # Every file is checked before the first is labelled.
        if work.is_done(source):
            work.skip(source)
            continue
        with work.attempt(source):
            job = Job(segmenter, source, targets[source], mapping)
            work.check_replaceable(job.target, source)
            jobs[source] = job
            _announce_fields(job, options)
    notice_once_each(remark for job in jobs.values() for remark in job.columns.remarks())

    if jobs:
        # Every input gives a buffer, even one that is done or another process's: labels must not
        # depend on how the work was shared or interrupted.
        clouds = dict(_opened(segmenter, list(targets) if neighbours else [], jobs, options))
        sources, positions = [*clouds], {source: at for at, source in enumerate(clouds)}
        waiting = [positions[source] for source in jobs if neighbours]
        folder.mkdir(parents=True, exist_ok=True)
        predictor = predictor_for(segmenter, votes, mapping, folder, precision)
        unknown = Counter[int]()
        survey = Neighbours(tiling_of(segmenter), [*clouds.values()], waiting, folder, one_survey)
        with closing(survey):
            for number, (source, job) in enumerate(jobs.items(), 1):
                with work.attempt(source):
                    around = survey.around(positions[source]) if neighbours else []
                    _check_up_to_date(
                        work, source, [sources[at] for at in around if sources[at] not in jobs]
                    )
                    buffer = survey.buffer_of(positions[source]) if neighbours else ()
                    with console.reporting(f"{number}/{len(jobs)} {source.name}") as report:
                        count = job.run(predictor, buffer, report)
                    unknown.update(job.unknown)
                    say(f"Wrote {count:,} labelled points to {job.target}")
                    if options.mark_noise:
                        low, high = job.marked[LOW_NOISE], job.marked[HIGH_NOISE]
                        say(f"Found {low:,} points of low noise and {high:,} of high noise in it")
        notice_unknown_codes(unknown)
    return work.finish("labelled")


def _check_up_to_date(work: batch.Batch, source: Path, neighbours: list[Path]) -> None:
    """Raises if neighbours were labelled before this file was there, or before it was repaired.

    The file is left unlabelled, so that every rerun fails until their labels are right.
    """
    status = source.stat()
    # A copy may keep an old mtime, and an archive may give one that is in the future.
    times = status.st_mtime_ns, status.st_ctime_ns
    changed = max((each for each in times if each <= time.time_ns()), default=0)
    outputs = (work.targets[each] for each in neighbours if work.is_done(each))
    if stale := [each for each in outputs if each.stat().st_mtime_ns <= changed]:
        advice = "" if any(map(work.is_protected, stale)) else "give --overwrite, or "
        raise ValueError(
            f"{source} is newer than the labels of its neighbours, so they lack its buffer; "
            f"{advice}run again after removing {', '.join(map(str, stale))}"
        )


def _targets(inputs: list[Path], out: Path, recursive: bool) -> tuple[Path, dict[Path, Path]]:
    """The folder of outputs, and each source's labelled copy."""
    several = len(inputs) > 1 or inputs[0].is_dir()
    is_file = batch.names_a_file(out, inputs, [".label"])
    names = console.clouds_in(inputs, recursive, out if recursive and not is_file else None)
    if out.suffix and not (several or is_file or out.is_dir()):
        raise ValueError(f"--out {out} must be a point-cloud file, as out.laz is, or a folder")
    if not names:
        raise ValueError(f"every input is inside --out {out}; give the outputs another folder")
    console.check_writable(folder := out.parent if is_file else out)
    return folder, {
        source: out if is_file else out / name.with_name(output_name(source))
        for source, name in names.items()
    }


def _opened(
    model: Segmenter, sources: list[Path], jobs: dict[Path, Job], options: Options
) -> Iterator[tuple[Path, CloudReader]]:
    """Those that can be read. The others fail in the process whose share they are in."""
    for source in sources:
        try:
            cloud = jobs[source].columns if source in jobs else open_for(model, source, options)
        except batch.FILE_ERRORS as error:
            notice_no_buffer(error)
        else:
            yield source, cloud


def _announce_fields(job: Job, options: Options) -> None:
    source, present = job.file.path, job.file.fields
    if options.label_field and job.field not in present:
        say(f"{source} has no field {job.field!r}, so that is added")
    if job.height and fields.find(present, job.height):
        say(f"{source} has a {job.height} field, and its copy gets new values in it")
    if job.probability and fields.find(present, job.probability):
        say(f"{source} has a {job.probability} field, and its copy gets new values in it")
    elif job.probability not in (None, options.confidence, CONFIDENCE):
        say(f"{source} has a confidence field of whole numbers, so {job.probability} is added")
