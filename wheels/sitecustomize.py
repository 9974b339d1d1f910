"""Keeps Python 3.12 from two calls that Wine 8 lacks. It is only for the Python under Wine."""

import _winapi
import os


def parent_id() -> int:
    import psutil

    return psutil.Process().ppid()


os.getppid = parent_id  # torch's loader workers call it.
vars(_winapi).pop("CopyFile2", None)  # shutil then copies by reading and writing.
