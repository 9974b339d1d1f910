"""What the commands share: the terminal, the device, and their place among several processes."""

import io
import logging
import os
import re
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from ..io.files import is_disk_full
from ..io.search import find_clouds
from ..notices import printable
from ..segmentation.evaluation.metrics import Scores
from ..segmentation.prediction.inference import Report


def place() -> tuple[int, int]:
    """This process's rank, and the number of processes, as `torchrun` gives them."""
    if "LOCAL_RANK" not in os.environ:
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def chosen_device(name: str | None) -> torch.device:
    """By default, a GPU if there is one. Under `torchrun`, each process takes its own."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise ValueError(f"--device must be cpu, cuda or cuda:N, but is {name!r}") from None
    if device.type == "cpu":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if device.type != "cuda" or index >= torch.cuda.device_count():
        raise ValueError(f"there is no device {device.type}:{index}; see `sparseconv info`")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def escape_missing_letters() -> None:
    """Makes the output spell out what its encoding lacks, as stderr does, in place of failing."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def say(text: str) -> None:
    with _to_stdout():
        print(printable(text), flush=True)


@contextmanager
def _to_stdout() -> Iterator[None]:
    """Drops output that a full disk refused, or Python would fail on it again as it exits."""
    try:
        yield
    except OSError as error:
        if not is_disk_full(error):
            raise
        with suppress(OSError):
            sys.stdout.close()
        raise OSError(error.errno, error.strerror, "standard output") from error


def notify(text: str) -> None:
    """On stderr, so that a command's output can be piped."""
    print(printable(_with_flags(text)), file=sys.stderr, flush=True)


def complain(error: BaseException) -> None:
    notify(f"sparseconv: error: {error}")


def _with_flags(text: str) -> str:
    """Replaces each keyword argument, which a message writes as `name=`, by its flag."""
    return re.sub(r"`([a-z][a-z0-9_]*)=`", lambda match: f"--{match[1].replace('_', '-')}", text)


@contextmanager
def naming_flags() -> Iterator[None]:
    """Makes the library's logged notices name flags in place of keyword arguments."""

    def reword(record: logging.LogRecord) -> bool:
        record.msg, record.args = _with_flags(record.getMessage()), ()
        return True

    logger = logging.getLogger("sparseconv")
    logger.addFilter(reword)
    try:
        yield
    finally:
        logger.removeFilter(reword)


def show(scores: Scores) -> None:
    show_table(scores.table())
    if scores.dtm:
        say(scores.dtm.summary())
    say(scores.summary())


def show_files(scores: Scores) -> None:
    for name, file in scores.files.items():
        say("")
        if not file.points.any():
            say(f"{name}: no point has a code of these classes")
            continue
        dtm = f", DTM RMSE {file.dtm.rmse:.3f} m" if file.dtm.cells else ""
        say(f"{name}: mean IoU {file.mean_iou:.3f}, accuracy {file.accuracy:.3f}{dtm}")
        show_table(file.table())


def show_table(table: Table) -> None:
    with _to_stdout():
        Console().print(table)


def progress_bar() -> Progress:
    """On stderr, so that a command's output can be piped, and in the first process alone."""
    columns = *Progress.get_default_columns()[1:3], TimeElapsedColumn()
    console = Console(stderr=True)
    return Progress(
        *columns,
        TextColumn("{task.description}", markup=False),
        console=console,
        refresh_per_second=2,
        transient=True,
        redirect_stdout=False,
        disable=place()[0] > 0 or not console.is_terminal,
    )


@contextmanager
def reporting(title: str) -> Iterator[Report]:
    with progress_bar() as bar:
        task = bar.add_task(printable(title), total=1)

        def report(stage: str, done: int, total: int | None) -> None:
            words = printable(f"{title}: {stage}" + (f", {done:,} points" if done else ""))
            bar.update(task, description=words, completed=done / total if total else None)

        yield report


def clouds_in(
    paths: list[Path], recursive: bool = False, out: Path | None = None, takes_labels: bool = False
) -> dict[Path, Path]:
    """`find_clouds`, in which only the first process says what was passed over."""
    tell = notify if place()[0] == 0 else lambda line: None
    return find_clouds(paths, recursive, out, tell, takes_labels)


def check_writable(folder: Path) -> None:
    existing = next(filter(Path.exists, (folder, *folder.absolute().parents)), None)
    if existing is None:
        raise OSError(f"cannot write in {folder}: there is no drive {folder.anchor}")
    trial = existing / f".{uuid.uuid4().hex}"  # Tried, since os.access overlooks access lists.
    make, remove = (trial.touch, trial.unlink) if existing == folder else (trial.mkdir, trial.rmdir)
    try:
        make()
    except OSError as error:
        refused = f"{existing} is not a folder that you may write in"
        reason = error.strerror if is_disk_full(error) else refused
        raise OSError(f"cannot write in {folder}: {reason}") from error
    remove()


def check_picture(path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise ValueError(f"--out {path} must be a .png file")
    check_writable(path.parent)
