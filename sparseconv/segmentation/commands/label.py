"""`sparseconv predict`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from ...io import fields
from ...io.files import SUFFIXES, identity
from ...io.source import output_name
from ...notices import notice_once_each
from ..catalog import notice_no_buffer
from ..classes import HIGH_NOISE, LOW_NOISE
from ..clouds import Columns
from ..coding import Coding, Options
from ..folder import load
from ..model import Segmenter
from ..neighbours import Neighbours
from ..prediction import CONFIDENCE, Job, labeller_for, notice_unknown_codes, open_for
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
    recursive: bool,
    device: str | None,
    overwrite: bool,
    precision: str,
    **flags: Any,
) -> int:
    """Returns how many files failed. One that fails does not stop the others."""
    segmenter = load(model).to(console.chosen_device(device))
    options = Options(confidence=probability_field or confidence, **flags)
    coding = Coding(segmenter, options)
    folder, targets = _targets(inputs, out, recursive)
    share, originals = batch.share(list(targets)), batch.Originals(inputs, recursive)
    jobs: dict[Path, Job] = {}
    failures = 0
    for source in share:  # Every file is checked before the first is labelled.
        target = targets[source]
        try:
            if target.exists() and not overwrite and identity(target) != identity(source):
                say(f"Skipping {source}: {target} already exists, and --overwrite was not given")
                continue
            job = Job(segmenter, source, target, coding)
            if target.exists():
                originals.protect(target, source)
            jobs[source] = job
            _announce_fields(job, options)
        except batch.FILE_ERRORS as error:
            batch.complain(source, error)
            failures += 1
    notice_once_each(remark for job in jobs.values() for remark in job.columns.remarks())

    if jobs:
        # Every input gives a buffer, even one that is done or another process's: labels must not
        # depend on how the work was shared or interrupted.
        clouds = dict(_opened(segmenter, list(targets) if neighbours else [], jobs, options))
        positions = {source: at for at, source in enumerate(clouds)}
        waiting = [positions[source] for source in jobs if neighbours]
        folder.mkdir(parents=True, exist_ok=True)
        labeller = labeller_for(segmenter, votes, coding, folder, precision)
        unknown = Counter[int]()
        with closing(Neighbours(segmenter, list(clouds.values()), waiting, folder)) as survey:
            for number, (source, job) in enumerate(jobs.items(), 1):
                try:
                    buffer = survey.lent_to(positions[source]) if neighbours else ()
                    with console.reporting(f"{number}/{len(jobs)} {source.name}") as report:
                        count = job.run(labeller, buffer, report)
                    unknown.update(job.unknown)
                    say(f"Wrote {count:,} labelled points to {job.target}")
                    if options.mark_noise:
                        low, high = job.marked[LOW_NOISE], job.marked[HIGH_NOISE]
                        say(f"Found {low:,} points of low noise and {high:,} of high noise in it")
                except batch.FILE_ERRORS as error:
                    batch.complain(source, error)
                    failures += 1
        notice_unknown_codes(unknown)
    if failures and len(share) > 1:
        say(f"{failures} of {len(share)} files could not be labelled")
    return failures


def _targets(inputs: list[Path], out: Path, recursive: bool) -> tuple[Path, dict[Path, Path]]:
    """The folder of outputs, and each source's labelled copy."""
    several = len(inputs) > 1 or inputs[0].is_dir()
    is_file = out.suffix.lower() in (*SUFFIXES, ".label") and not out.is_dir()
    names = console.clouds_in(inputs, recursive, out if recursive and not is_file else None)
    if several and is_file:
        raise ValueError(f"--out {out} must be a folder, since the input is not one file")
    if out.suffix and not (several or is_file or out.is_dir()):
        raise ValueError(f"--out {out} must be a point-cloud file, as out.laz is, or a folder")
    if not names:
        raise ValueError(f"every input is inside --out {out}; give the outputs another folder")
    console.check_writable(folder := out.parent if is_file else out)
    targets = {
        source: out if is_file else out / name.with_name(output_name(source))
        for source, name in names.items()
    }
    claims = Counter(str(target).casefold() for target in targets.values())  # as some disks see it
    for target in targets.values():
        if (count := claims[str(target).casefold()]) > 1:
            raise ValueError(f"{count} inputs would be written as {target}; label them separately")
    return folder, targets


def _opened(
    model: Segmenter, sources: list[Path], jobs: dict[Path, Job], options: Options
) -> Iterator[tuple[Path, Columns]]:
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
