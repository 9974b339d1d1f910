"""`sparseconv convert`."""

from pathlib import Path

from ...io import read, write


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
    write(out, read(inputs[0], columns=columns), overwrite=overwrite)
    return 0
