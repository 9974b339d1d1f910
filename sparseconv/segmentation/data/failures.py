"""Going on with a job's other files when one of them cannot be used."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from ...io.files import is_disk_full

OnError = Callable[[Exception], None]
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@contextmanager
def caught(on_error: OnError | None) -> Iterator[None]:
    """Gives `on_error` what a bad file raises. A full disk is no file's fault, and is raised."""
    try:
        yield
    except (OSError, ValueError) as error:
        if on_error is None or is_disk_full(error):
            raise
        traceback.clear_frames(error.__traceback__)  # A kept error must not keep a file's points.
        on_error(error)


def successes(
    work: Callable[[_Item], _Result], items: Iterable[_Item], on_error: OnError | None
) -> list[_Result]:
    """The results for the items that do not fail. If all fail, the last error is raised."""
    if on_error is None:
        return [work(item) for item in items]
    results, errors = list[_Result](), list[Exception]()
    for item in items:
        with caught(errors.append):
            results.append(work(item))
        while len(errors) > (0 if results else 1):
            on_error(errors.pop(0))
    if errors:
        raise errors[0]
    return results
