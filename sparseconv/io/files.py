"""Comparing paths, and writing files atomically."""

import errno
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .. import system

_SHORT_NAME = 100  # A name of this many bytes leaves room for a suffix on any file system.


def real(path: Path) -> Path:
    """Resolves symbolic links. Unlike `Path.resolve`, it does not raise for a loop of them."""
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
    """A key that is equal for all paths to one file, even if the file cannot be reached."""
    try:
        status = path.stat()
    except OSError:
        return real(path)
    return status.st_dev, status.st_ino


def exists(path: Path) -> bool:
    """False if its folder may not be searched, where `Path.exists` would raise."""
    return os.path.exists(path)  # noqa: PTH110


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
    """A temporary name to write to, which becomes `path` if the block finishes."""
    with _claimed(path) as partial:
        try:
            partial.write_bytes(b"")
            yield partial
            _flush(partial)
            system.replace(partial, path)
        except BaseException:
            with suppress(OSError):  # The first error is the one to report.
                partial.unlink()
            raise


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """An empty folder to write files in, which becomes `path` if the block finishes."""
    with _claimed(path) as partial:
        shutil.rmtree(partial, ignore_errors=True)
        try:
            (new := partial / "new").mkdir(parents=True)
            yield new
            for file in new.iterdir():
                _flush(file)
            if os.path.lexists(path):  # A folder cannot be renamed over another.
                system.replace(path, partial / "old")
            system.replace(new, path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _flush(file: Path) -> None:
    with file.open("r+b") as written:
        os.fsync(written.fileno())


@contextmanager
def _claimed(path: Path) -> Iterator[Path]:
    """Locks a target, and yields its temporary name.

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
        yield partial


@contextmanager
def writing_all(paths: list[Path]) -> Iterator[list[BinaryIO]]:
    """Opens a stream for each file. None appears until all are complete, and the first one last."""
    with ExitStack() as renames, ExitStack() as streams:
        partials = [renames.enter_context(replacing(path)) for path in paths]
        yield [streams.enter_context(partial.open("wb")) for partial in partials]


@contextmanager
def _errors_naming(path: Path, *temporary: Path) -> Iterator[None]:
    """Puts `path` in an OSError that names a temporary file or, for a full disk, no file."""
    try:
        yield
    except OSError as error:
        if error.filename in map(str, temporary) or (is_disk_full(error) and not error.filename):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
