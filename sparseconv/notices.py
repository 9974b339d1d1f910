"""What a user should know that does not stop the work. It is logged as a warning."""

import logging
from collections.abc import Iterable

_log = logging.getLogger("sparseconv")


def printable(text: str) -> str:
    """With control characters spelt out, so that a file's name cannot command the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def notice(text: str) -> None:
    _log.warning("%s", printable(text))


def notice_once_each(pairs: Iterable[tuple[str, str]]) -> None:
    """From files' names and what is to be said of them: one line for files that share a remark."""
    names: dict[str, list[str]] = {}
    for name, remark in pairs:
        names.setdefault(remark, []).append(name)
    for remark, (first, *others) in names.items():
        notice(f"{first} (and {len(others)} more): {remark}" if others else f"{first}: {remark}")
