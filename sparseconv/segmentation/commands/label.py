"""`sparseconv predict` and `sparseconv evaluate`."""

import json as json_format
from collections import Counter
from pathlib import Path
from typing import Any

from ...io import fields
from ...io.files import SUFFIXES
from ...io.source import output_name
from .. import prediction
from ..folder import load
from . import console
from .console import say


def predict(
    model: Path,
    inputs: list[Path],
    out: Path,
    votes: int,
    confidence: bool,
    probability_field: str | None,
    label_field: str | None,
    device: str | None,
    overwrite: bool,
) -> int:
    segmenter, (rank, processes) = load(model).to(console.chosen_device(device)), console.place()
    jobs, ready, failures = _jobs(inputs, out)[rank::processes], [], 0
    for source, target in jobs:  # Every file is checked before the first is labelled.
        try:
            if target.exists() and not overwrite and not target.samefile(source):
                say(f"Skipping {source}: {target} already exists, and --overwrite was not given")
                continue
            wanted = probability_field or confidence
            file, field, chance = prediction.prepared(
                segmenter, source, target, wanted, label_field
            )
            if label_field and field not in file.fields:
                say(f"{source} has no field {field!r}, so that is added")
            if chance and fields.find(file.fields, chance):
                say(f"{source} has a {chance} field, and its copy gets new values in it")
            elif chance not in (None, probability_field, prediction.CONFIDENCE):
                say(f"{source} has a confidence field of whole numbers, so {chance} is added")
            ready.append((source, target))
        except (OSError, ValueError) as error:
            console.complain(error)
            failures += 1

    options: dict[str, Any] = {"votes": votes, "label_field": label_field}
    options |= {"confidence": confidence, "probability_field": probability_field}
    for number, (source, target) in enumerate(ready, 1):
        try:
            with console.reporting(f"{number}/{len(ready)} {source.name}") as report:
                count = prediction.predict_file(
                    segmenter, source, target, overwrite=overwrite, report=report, **options
                )
            say(f"Wrote {count:,} labelled points to {target}")
        except (OSError, ValueError) as error:
            console.complain(error)
            failures += 1
    if failures and len(jobs) > 1:
        say(f"{failures} of {len(jobs)} files could not be labelled")
    return failures


def evaluate(
    model: Path,
    inputs: list[Path],
    votes: int,
    label_field: str | None,
    device: str | None,
    json: bool,
) -> None:
    segmenter = load(model).to(console.chosen_device(device))
    with console.reporting("Scoring") as report:
        scores = prediction.evaluate(
            segmenter,
            console.clouds_in(inputs),
            votes=votes,
            label_field=label_field,
            report=report,
        )
    if json:
        return print(json_format.dumps(scores.as_dict(), indent=2))
    console.show(scores)
    for line in [
        "",
        "Points of each true class (rows) by predicted class:",
        *scores.confusion_lines(),
    ]:
        say(line)


def _jobs(inputs: list[Path], out: Path) -> list[tuple[Path, Path]]:
    """Each source and its target."""
    sources = console.clouds_in(inputs)
    several = len(inputs) > 1 or inputs[0].is_dir()
    is_file = out.suffix.lower() in (*SUFFIXES, ".label") and not out.is_dir()
    if several and is_file:
        raise ValueError(f"--out {out} must be a folder, since the input is not one file")
    if out.suffix and not (several or is_file or out.is_dir()):
        raise ValueError(f"--out {out} must be a point-cloud file, as out.laz is, or a folder")
    console.check_writable(out.parent if is_file else out)
    jobs = [(source, out if is_file else out / output_name(source)) for source in sources]
    ((target, count),) = Counter(target for _, target in jobs).most_common(1)
    if count > 1:
        raise ValueError(f"{count} inputs would be written as {target}; label them separately")
    return jobs
