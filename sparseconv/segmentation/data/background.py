"""Overlapping two stages of a pipeline."""

from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import TypeVar

_Item = TypeVar("_Item")


def prefetched(items: Iterable[_Item], stop: Event | None = None) -> Generator[_Item, None, None]:
    """The same items, none of which is None. Another thread makes the next while each is in use.

    Close it before anything that `items` uses: that sets `stop`, and waits for the thread.
    """
    iterator = iter(items)
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, iterator, None)
        try:
            while (item := coming.result()) is not None:
                coming = thread.submit(next, iterator, None)
                yield item
        finally:
            if stop:
                stop.set()
