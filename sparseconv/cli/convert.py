"""`sparseconv convert`."""

from functools import cache
from pathlib import Path

from ..io import convert as conversion
from ..io import kitti
from ..io.crs import named
from ..io.files import exists, identity
from ..io.formats import WRITTEN_SUFFIXES, suffix_of, writer_of
from ..io.source import open_cloud
from . import batch, console


@batch.ending_together()
def convert(
    inputs: list[Path],
    out: Path,
    to: str | None,
    columns: list[str] | None,
    crs: str | None,
    drop: list[str],
    recursive: bool,
    overwrite: bool,
) -> int:
    """Returns how many files failed. One that fails does not stop the others."""
    system = None if crs is None else named(crs)
    jobs = _jobs(inputs, out, to, recursive)
    work = batch.Batch(jobs, inputs, recursive, overwrite, columns)
    work.originals.update(identity(file) for source in jobs for file in _labels_read(source))
    # Every input counts, even one that is done or another process's, so that all get one rule.
    brightest = cache(lambda: conversion.brightest_colour(jobs, columns) if len(jobs) > 1 else 0)
    for source in work.share:
        target = jobs[source]
        if target != out and work.is_done(source):
            work.skip(source)
            continue
        if target != out and identity(target) == identity(source):
            work.skip(source, "is that file")
            continue
        with work.attempt(source):
            work.check_replaceable(target, source)
            if suffix_of(target) == ".bin":
                work.check_replaceable(target.with_suffix(".label"), source)
            work.check_unique(source)
            file = open_cloud(source, columns)
            for notice in file.notices:
                console.notify(notice)
            target.parent.mkdir(parents=True, exist_ok=True)
            for notice in conversion.convert(file, target, system, drop, brightest):
                console.notify(notice)
            console.say(f"Wrote {target}")
    return work.finish("converted")


def _jobs(inputs: list[Path], out: Path, to: str | None, recursive: bool) -> dict[Path, Path]:
    """Each source's target."""
    suffix = None if to is None else f".{to.lower().removeprefix('.')}"
    if suffix and suffix not in WRITTEN_SUFFIXES:
        raise ValueError(f"--to must be one of {', '.join(WRITTEN_SUFFIXES)}, but is {to!r}")
    is_file = batch.names_a_file(out, inputs)
    sources = console.clouds_in(inputs, recursive, None if is_file else out)
    console.check_writable(out.parent if is_file else out)
    if is_file:
        writer_of(out)
        if suffix not in (None, suffix_of(out)):
            raise ValueError(f"--to {to} and --out {out} name different formats")
        return dict.fromkeys(sources, out)
    if suffix is None:
        raise ValueError(f"--out {out} names no format; name a file such as out.laz, or add --to")
    stems = {s: name.name[: len(name.name) - len(suffix_of(name))] for s, name in sources.items()}
    return {s: out / name.parent / (stems[s] + suffix) for s, name in sources.items()}


def _labels_read(source: Path) -> list[Path]:
    """A KITTI scan's labels are an input too."""
    labels = kitti.label_paths(source) if suffix_of(source) == ".bin" else ()
    return [file for file in labels if exists(file)]
