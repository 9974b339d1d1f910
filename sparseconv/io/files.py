"""Finding input files, and writing output files whole or not at all."""

# The tests of `os.path` answer False where those of `Path` raise, as in a folder that is closed.
# ruff: noqa: PTH110, PTH112

import errno
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .. import system
from ..notices import notice

_SURELY_CLOUDS = (".las", ".laz", ".ply", ".pcd", ".e57", ".bin")
_PERHAPS_NOTES = (".txt", ".csv")
SUFFIXES = (*_SURELY_CLOUDS, ".npy", ".npz", ".xyz", ".pts", *_PERHAPS_NOTES)
_SHORT_NAME = 100  # A name of this many bytes leaves room for a suffix on any file system.


def find_clouds(
    paths: Iterable[Path],
    recursive: bool = False,
    out: Path | None = None,
    tell: Callable[[str], None] = notice,
) -> dict[Path, Path]:
    """The files named and those in the folders named, each with its name under that folder.

    A broken link and a folder that cannot be listed are among them. Opening one fails as a damaged
    file does, so each command reports it and goes on with the rest.

    Args:
        out: the folder of outputs, which is not searched unless it is named.
        tell: is given a line about whatever is passed over.
    """
    paths, names, others = list(paths), dict[Path, Path](), set[Path]()
    for path in paths:
        if not os.path.lexists(path):
            raise FileNotFoundError(f"{path} does not exist")
        if not os.path.isdir(path):
            names |= {} if _is_special(path, tell) else {path: Path(path.name)}
            continue
        found, rest = _search(path, recursive, out, tell)
        if not found:
            where = "under it" if recursive else "directly inside it; --recursive looks deeper"
            raise FileNotFoundError(f"{path} has no {', '.join(SUFFIXES)} file {where}")
        names |= found
        others.update(rest)
    if paths and not names:
        raise ValueError("no input is a regular file")
    if others := others - names.keys():
        tell(f"Passing over {min(others)} and its like ({len(others)}); name any that is a cloud")

    # A file with several names is taken once, and by its own name sooner than by a link's.
    taken: dict[Path, Path] = {}
    for file in sorted(names, key=os.path.islink):
        first = taken.setdefault(real(file), file)
        if names[file] != names[first]:
            tell(f"Passing over {file}: it is the same file as {first}")
    kept = set(taken.values())
    return {file: name for file, name in names.items() if file in kept}


def _search(
    top: Path, recursive: bool, out: Path | None, tell: Callable[[str], None]
) -> tuple[dict[Path, Path], list[Path]]:
    """A folder's clouds with their names, and the other files that have a cloud's suffix.

    Links to folders are followed, but no folder is searched twice.
    """
    searched, pending = dict[Path, Path](), [top]
    files, unlisted = list[Path](), list[Path]()
    while pending:
        folder = pending.pop()
        if out and folder != top and real(folder) == real(out):
            tell(f"Passing over {folder}: it is the --out folder")
        elif (first := searched.setdefault(real(folder), folder)) != folder:
            tell(f"Passing over {folder}: it is the same folder as {first}")
        else:
            try:
                inside, folders = _listing(folder, recursive, tell)
            except OSError:
                unlisted.append(folder)
                continue
            files += inside
            pending += reversed(folders) if recursive else ()

    only_notes = all(file.suffix.lower() in _PERHAPS_NOTES for file in files)
    if not recursive and only_notes and os.path.isdir(top / "velodyne"):
        scans, others = _search(top / "velodyne", False, out, tell)  # This is a KITTI sequence.
        return scans, files + others
    # A delivery keeps its reports in folders of their own, so those are judged with the rest.
    clouds = [*_clouds_among(files), *unlisted]
    names = {
        file: Path(real(top).name) if file == top else file.relative_to(top) for file in clouds
    }
    return names, [file for file in files if file not in names]


def _listing(
    folder: Path, recursive: bool, tell: Callable[[str], None]
) -> tuple[list[Path], list[Path]]:
    """The files in it that have a cloud's suffix, and its folders."""
    files, folders = [], []
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):  # macOS leaves a "._" twin beside each file on a shared disk.
            continue
        if os.path.isdir(path):
            folders.append(path)
        elif path.suffix.lower() in SUFFIXES:
            files += [] if _is_special(path, tell) else [path]
        elif recursive and not os.path.exists(path):
            tell(f"Passing over {path}: it cannot be reached, and may be a folder")
    return files, folders


def _is_special(path: Path, tell: Callable[[str], None]) -> bool:
    """Whether it is a pipe, a socket or a device. Opening one could wait for ever."""
    is_special = os.path.exists(path) and not path.is_file()
    if is_special:
        tell(f"Passing over {path}: it is not a regular file")
    return is_special


def _clouds_among(files: list[Path]) -> list[Path]:
    clouds = [file for file in files if file.suffix.lower() not in _PERHAPS_NOTES]
    if any(file.suffix.lower() in _SURELY_CLOUDS for file in files):
        has_las = any(file.suffix.lower() in (".las", ".laz") for file in files)
        return [f for f in clouds if not (has_las and f.suffix.lower() in (".npy", ".npz", ".bin"))]
    return [file for file in files if file.stem.lower() not in ("readme", "license", "licence")]


def real(path: Path) -> Path:
    """With its links followed. Unlike `Path.resolve`, it does not raise for a circle of links."""
    return Path(os.path.realpath(path))


def destination(path: str | os.PathLike[str]) -> Path:
    """Where a path will lead once its folders have been made.

    `new/../tiles` does not exist while `new` does not, so a check on it would miss `tiles`.
    """
    path = Path(path)
    if ".." not in path.parts:
        return path
    return real(path) if path.name == ".." else real(path.parent) / path.name


def identity(path: Path) -> tuple[int, int] | Path:
    """The same for every name of a file, links included, even if the file cannot be reached."""
    try:
        status = path.stat()
    except OSError:
        return real(path)
    return status.st_dev, status.st_ino


def exists(path: Path) -> bool:
    """False if its folder may not be searched, where `Path.exists` would raise."""
    return os.path.exists(path)


def is_disk_full(error: BaseException) -> bool:
    """Whether a write found no room: on the disk, in a quota, or under a limit on a file's size."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def making(folder: Path) -> Iterator[None]:
    """Makes a folder and its parents, and afterwards removes those of them that are empty."""
    made = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for each in made:
            with suppress(OSError):
                each.rmdir()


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
    name = os.fsencode(path.name)
    stem = path.name if len(name) <= _SHORT_NAME else hashlib.sha256(name).hexdigest()
    # The lock is a file of its own, since Windows renames no file that is open.
    partial, lock = (path.with_name(f".{stem}.{kind}") for kind in ("partial", "lock"))
    refusal = f"cannot write {path}: another process is writing it"
    with _errors_naming(path, partial, lock), locked(lock, refusal):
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


@contextmanager
def _errors_naming(path: Path, *temporary: Path) -> Iterator[None]:
    """The system's error names a temporary file or, for a full disk, no file. This names `path`."""
    try:
        yield
    except OSError as error:
        if error.filename in map(str, temporary) or (is_disk_full(error) and not error.filename):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
