"""The line of a user's code that is running."""

import inspect
import os
from pathlib import Path

import torch

Source = tuple[str, int] | None  # a file and a line
_LIBRARIES = tuple(
    f"{path}{os.sep}" for path in (Path(__file__).parents[2], Path(torch.__file__).parent)
)


class _UsersFiles(dict[str, bool]):
    """Whether each file is neither ours nor torch's."""

    def __missing__(self, file: str) -> bool:
        return self.setdefault(file, not file.startswith(_LIBRARIES))


_IS_USERS = _UsersFiles()
is_users = _IS_USERS.__getitem__


def users_line() -> Source:
    frame = inspect.currentframe()
    while frame is not None and not _IS_USERS[frame.f_code.co_filename]:
        frame = frame.f_back
    return frame and (frame.f_code.co_filename, frame.f_lineno)
