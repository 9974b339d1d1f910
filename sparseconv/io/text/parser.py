"""Parsing a block of lines into columns, with NumPy's parser where it can, or else with `csv`."""

import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .dialect import Dialect
from .inference import SWAP_MARKS
from .lines import split


def parse(
    block: Mapping[int, str], dialect: Dialect, kinds: Mapping[str, type]
) -> dict[str, NDArray[Any]]:
    """An array for each column in `kinds`: of that kind if every cell suits, or else of strings.

    If the file has decimal commas, commas and points are swapped in the strings.

    Args:
        block: lines of points, by their numbers from 0.
    """
    lines, delimiter, width = list(block.values()), dialect.delimiter, len(dialect.names)
    if dialect.decimal == ",":  # One long string is translated several times faster than many.
        text, ends = "".join(lines).translate(SWAP_MARKS), accumulate(map(len, lines))
        lines = [text[start:end] for start, end in pairwise([0, *ends])]
        delimiter = delimiter.translate(SWAP_MARKS)
    # The cheapest way to skip a column, and still count it, is to keep its first letter.
    table = _loadtxt(lines, delimiter, [kinds.get(name, "U1") for name in dialect.names])
    if table is None:
        rows = [split(line, delimiter) for line in lines]
        for number, row in zip(block, rows, strict=True):
            if len(row) != width:
                raise ValueError(f"line {number + 1} has {len(row)} columns, not {width}")
        table = np.array(rows, object).T
    return dict(zip(dialect.names, table, strict=True))


def _loadtxt(lines: list[str], delimiter: str, kinds: list[Any]) -> Any:
    """An array for each column, or None if NumPy cannot parse the lines as those kinds."""
    text, separator = "".join(lines), None if delimiter == " " else delimiter
    if separator and ' "' in text:  # NumPy misses a quote that follows a space.
        return None
    if not text.isascii() and re.search(r"[^\0-\xff]", text):  # Its integer parser needs Latin-1.
        kinds = [object if kind is int else kind for kind in kinds]
    dtype = [("", kind) for kind in kinds]
    with suppress(ValueError, Warning), warnings.catch_warnings():
        warnings.filterwarnings("error", "loadtxt")  # An old NumPy takes 1.5 for the integer 1.
        table = np.loadtxt(lines, dtype, None, separator, quotechar='"', unpack=True, ndmin=1)
        return table if len(table[0]) == len(lines) else None  # A stray quote joins lines.
    return None
