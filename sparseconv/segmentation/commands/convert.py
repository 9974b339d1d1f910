"""`sparseconv convert`."""

from collections import Counter
from functools import cache
from pathlib import Path

from ...io import conversion, kitti
from ...io.crs import named
from ...io.files import SUFFIXES, identity
from ...io.formats import WRITTEN_SUFFIXES, suffix_of, writer_of
from ...io.source import open_cloud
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
    jobs, failures = _jobs(inputs, out, to, recursive), 0
    share, originals = batch.share(list(jobs)), batch.Originals(inputs, recursive)
    originals.files.update(identity(file) for source in jobs for file in _labels_read(source))
    claims = Counter(str(target).casefold() for target in jobs.values())
    # Every input counts, even one that is done or another process's, so that all get one rule.
    brightest = cache(lambda: conversion.brightest_colour(jobs, columns) if len(jobs) > 1 else 0)
    for source in share:
        target = jobs[source]
        try:
            is_source = identity(target) == identity(source)
            if target.exists() and (is_source or not overwrite) and target != out:
                why = "is that file" if is_source else "already exists"
                console.say(f"Skipping {source}: {target} {why}")
                continue
            for old in _files_replaced(target):
                originals.protect(old, source)
                if not overwrite:
                    raise FileExistsError(f"{old} already exists; --overwrite replaces it")
            if claims[str(target).casefold()] > 1:
                raise ValueError(f"{source} and another input would both be written as {target}")
            file = open_cloud(source, columns)
            for notice in file.notices:
                console.notify(notice)
            target.parent.mkdir(parents=True, exist_ok=True)
            for notice in conversion.convert(file, target, system, drop, brightest):
                console.notify(notice)
            console.say(f"Wrote {target}")
        except batch.FILE_ERRORS as error:
            batch.complain(source, error)
            failures += 1
    if failures and len(share) > 1:
        console.say(f"{failures} of {len(share)} files could not be converted")
    return failures


def _jobs(inputs: list[Path], out: Path, to: str | None, recursive: bool) -> dict[Path, Path]:
    """Each source's target."""
    suffix = None if to is None else f".{to.lower().removeprefix('.')}"
    if suffix and suffix not in WRITTEN_SUFFIXES:
        raise ValueError(f"--to must be one of {', '.join(WRITTEN_SUFFIXES)}, but is {to!r}")
    is_file = out.suffix.lower() in SUFFIXES and not out.is_dir()
    sources = console.clouds_in(inputs, recursive, None if is_file else out)
    console.check_writable(out.parent if is_file else out)
    if is_file:
        writer_of(out)
        if len(inputs) > 1 or inputs[0].is_dir():
            raise ValueError(f"--out {out} must be a folder, since the input is not one file")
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
    return [file for file in labels if file.exists()]


def _files_replaced(target: Path) -> list[Path]:
    labels = [target.with_suffix(".label")] if suffix_of(target) == ".bin" else []
    return [file for file in (target, *labels) if file.exists()]
