"""Finding input files, and writing output files whole or not at all."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

SUFFIXES = (".las", ".laz")


def find_clouds(paths: Iterable[Path]) -> list[Path]:
    """The files named, and the LAS and LAZ files directly inside the folders named."""
    found = []
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        inside = [path]
        if path.is_dir():  # macOS leaves a hidden "._" twin beside each file on a shared disk.
            visible = sorted(file for file in path.iterdir() if not file.name.startswith("."))
            inside = [file for file in visible if file.suffix.lower() in SUFFIXES]
        if not inside:
            raise FileNotFoundError(f"{path} has no .las or .laz file directly inside it")
        found += inside
    return list({file.resolve(): file for file in found}.values())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name to write to, which becomes `path` if the block finishes."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
