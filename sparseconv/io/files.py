"""Finding input files, and writing output files whole or not at all."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .. import system

_SURELY_CLOUDS = (".las", ".laz", ".ply", ".pcd", ".e57", ".bin")
_PERHAPS_NOTES = (".txt", ".csv")
SUFFIXES = (*_SURELY_CLOUDS, ".npy", ".npz", ".xyz", ".pts", *_PERHAPS_NOTES)


def find_clouds(paths: Iterable[Path], recursive: bool = False) -> dict[Path, Path]:
    """The files named and those in the folders named, each with its name under that folder."""
    found: dict[Path, tuple[Path, Path]] = {}
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        inside = {path: Path(path.name)}
        if path.is_dir() and recursive:
            inside = {file: file.relative_to(path) for file in _clouds_under(path)}
        elif path.is_dir():
            inside = {file: Path(file.name) for file in _clouds_in(path)}
        if not inside:
            where = "under it" if recursive else "directly inside it; --recursive looks deeper"
            raise FileNotFoundError(f"{path} has no {', '.join(SUFFIXES)} file {where}")
        found |= {file.resolve(): (file, name) for file, name in inside.items()}
    return dict(found.values())


def folders_under(top: Path) -> list[Path]:
    """With `top` itself, and without hidden ones. Links are followed, but never in a circle."""
    found, pending = dict[Path, Path](), [top]
    while pending:
        if (folder := pending.pop()).resolve() not in found:
            found[folder.resolve()] = folder
            pending += sorted(filter(Path.is_dir, folder.glob("[!.]*")), reverse=True)
    return list(found.values())


def _clouds_under(top: Path) -> list[Path]:
    """A delivery keeps its reports in folders of their own, so those are judged with the rest."""
    return _clouds_among([file for folder in folders_under(top) for file in _files_in(folder)])


def _files_in(folder: Path) -> list[Path]:
    # macOS leaves a hidden "._" twin beside each file on a shared disk.
    visible = [file for file in sorted(folder.iterdir()) if not file.name.startswith(".")]
    return [file for file in visible if file.suffix.lower() in SUFFIXES and not file.is_dir()]


def _clouds_in(folder: Path) -> list[Path]:
    files = _files_in(folder)
    only_notes = all(file.suffix.lower() in _PERHAPS_NOTES for file in files)
    if only_notes and (folder / "velodyne").is_dir():  # A KITTI sequence, beside its poses.txt.
        return _clouds_in(folder / "velodyne")
    return _clouds_among(files)


def _clouds_among(files: list[Path]) -> list[Path]:
    clouds = [file for file in files if file.suffix.lower() not in _PERHAPS_NOTES]
    if any(file.suffix.lower() in _SURELY_CLOUDS for file in files):
        has_las = any(file.suffix.lower() in (".las", ".laz") for file in files)
        return [f for f in clouds if not (has_las and f.suffix.lower() in (".npy", ".npz", ".bin"))]
    return [file for file in files if file.stem.lower() not in ("readme", "license", "licence")]


def destination(path: str | os.PathLike[str]) -> Path:
    """Where a path will lead once its folders have been made.

    `new/../tiles` does not exist while `new` does not, so a check on it would miss `tiles`.
    """
    path = Path(path)
    if ".." not in path.parts:
        return path
    return path.resolve() if path.name == ".." else path.parent.resolve() / path.name


def identity(path: Path) -> tuple[int, int]:
    """The same for every name of a file, links included."""
    status = path.stat()
    return status.st_dev, status.st_ino


@contextmanager
def locked(path: Path, refusal: str) -> Iterator[None]:
    """Makes a file, holds it for this process alone and then removes it; or raises."""
    with system.lock_file(path) as is_held:
        if not is_held:
            raise OSError(refusal)
        yield


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name to write to, which becomes `path` if the block finishes.

    A target has one such name, so what a killed run leaves is taken over by the next.
    """
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    # The lock is a file of its own, since Windows renames no file that is open.
    partial, lock = (path.with_name(f".{path.name}.{kind}") for kind in ("partial", "lock"))
    with locked(lock, f"cannot write {path}: another process is writing it"):
        try:
            partial.write_bytes(b"")
            yield partial
            with partial.open("r+b") as written:
                os.fsync(written.fileno())
            system.replace(partial, path)
        except BaseException:
            with suppress(OSError):  # The first error is the one to tell.
                partial.unlink()
            raise
