"""What the commands that write a file for each input share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed

from ...io.files import find_clouds, identity, real
from . import console

FILE_ERRORS = OSError, ValueError, MemoryError, torch.OutOfMemoryError  # These stop one file only.
_LONGEST_JOB = timedelta(days=20)


def share(sources: list[Path]) -> list[Path]:
    """This process's files. They are consecutive, since those tend to have the same neighbours."""
    rank, processes = console.place()
    return sources[len(sources) * rank // processes : len(sources) * (rank + 1) // processes]


@contextmanager
def ending_together() -> Iterator[None]:
    """Waits for the other processes of `torchrun`, which kills them once one has failed."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield
        return
    store, rank, processes = next(distributed.rendezvous("env://", timeout=_LONGEST_JOB))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    keys = [f"sparseconv/done/{attempt}/{each}" for each in range(processes)]
    try:
        yield
    finally:
        with suppress(distributed.DistError):  # The store may go with the first process to end.
            store.set(keys[rank], "done")
            store.wait(keys, _LONGEST_JOB)


def complain(source: Path, error: Exception) -> None:
    """A full disk or memory does not say which file it stopped."""
    reason = str(error) or type(error).__name__
    console.complain(error if str(source) in reason else ValueError(f"{source}: {reason}"))


class Originals:
    """The files that no output may replace: the inputs, and all under an input folder."""

    def __init__(self, inputs: list[Path], recursive: bool) -> None:
        self._folders = [path for path in inputs if path.is_dir()]
        # This search takes in the folder of outputs, to which a link may lead.
        self.files = set(map(identity, find_clouds(inputs, recursive, tell=lambda line: None)))

    def protect(self, target: Path, source: Path) -> None:
        """Raises if the target, which exists, is one of them."""
        for folder in self._folders:
            if real(target.parent).is_relative_to(real(folder)):
                raise ValueError(
                    f"cannot write {target} from {source}: it is under {folder}, one of the "
                    "inputs; remove it first, or give --out a folder elsewhere"
                )
        if identity(target) in self.files:
            raise ValueError(f"cannot write {target} from {source}: it is one of the inputs")
