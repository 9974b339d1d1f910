"""Overlapping two stages of a pipeline."""

from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")


def prefetched(items: Iterable[_Item]) -> Generator[_Item, None, None]:
    """The same items, none of which is None. Another thread makes the next while each is in use.

    Close it before anything that `items` uses: that waits for the thread.
    """
    iterator = iter(items)
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, iterator, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, iterator, None)
            yield item
