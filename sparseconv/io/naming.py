"""Names for the columns of a table of any format: the user's, or else a reported guess."""

from collections.abc import Collection, Sequence

import numpy as np

from . import fields
from .cells import as_numbers

PTS_COLUMNS = {3: (), 4: ("intensity",), 6: fields.COLOURS, 7: ("intensity", *fields.COLOURS)}


def checked(columns: Sequence[str] | None) -> list[str] | None:
    """The user's names, if there are any, with an empty one for each column to skip."""
    if columns is None:
        return None
    if isinstance(columns, str) or not all(isinstance(name, str) for name in columns):
        raise ValueError(f"columns must be a list such as ['x', 'y', 'z'], not {columns!r}")
    names = ["" if name.strip() in ("_", "-") else name.strip() for name in columns]
    fields.check_distinct([name.casefold() for name in names if name])
    if not (axes := fields.find_all(names, fields.AXES)):
        raise ValueError(f"--columns must name x, y and z, but is {','.join(columns)}")
    for name in set(names) - {"", *axes}:
        fields.check_name(name)
    return names


def for_table(given: list[str], width: int, own: Sequence[str] = ()) -> list[str]:
    """The given names, then the file's `own` for later columns, such as a labelled copy adds."""
    names = [*given, *own[len(given) : width]]
    if len(names) != width:
        raise ValueError(f"it has {width} columns, but --columns names {len(given)}")
    fields.check_distinct([name for name in names if name])
    return names


def from_header(own: list[str], filled: Collection[int], axes: list[str]) -> list[str]:
    """A header's names, with its column's number for one that is repeated or missing."""
    names = list(own)
    for place, name in enumerate(own):
        is_repeated = name and name not in axes and own.count(name) > 1
        if is_repeated or (not name and place in filled):
            names[place] = f"{name or 'column'}_{place + 1}"
    fields.check_distinct([name for name in names if name])
    return names


def guessed(columns: list[tuple[str, ...]], is_pts: bool, is_counted: bool) -> list[str]:
    """The likeliest names for columns of text, from their first cells."""
    width, table = len(columns), np.empty((len(columns[0]), len(columns)))
    for place, cells in enumerate(columns):  # A column of text becomes NaN.
        table[:, place] = as_numbers([cell.replace(",", ".") for cell in cells])
    is_whole = [all(map(str.isdecimal, cells)) for cells in columns]
    names = fields.numbered(width)

    with np.errstate(all="ignore"):
        first_steps, second_steps = np.diff(table[:, :2], axis=0).T
        lengths = np.linalg.norm(table[:, -3:], axis=1)
    counts_up = (first_steps == 1) & (second_steps != 0)  # In a raster x counts too, but y stays.
    skips = len(table) > 2 and counts_up.any() and (first_steps > 0).all()  # as field books do
    if is_whole[:4] == [True, False, False, False] and (skips or 2 * counts_up.sum() >= len(table)):
        return ["id", *fields.AXES, *names[4:]]
    # In "intensity, return, class" and its like, what stands in green's place is 1 to 7.
    # A file that counts its points is a true PTS file, whatever its colours.
    has_returns = width > 4 and not is_counted and np.isin(table[:, -2], range(1, 8)).all()
    if is_pts and width in PTS_COLUMNS and not has_returns:
        return [*fields.AXES, *PTS_COLUMNS[width]]
    if is_pts and width == 7:
        return [*fields.AXES, "intensity", *names[4:]]
    if width == 6 and ((abs(lengths - 1) < 0.025) | (lengths == 0)).all():
        return [*fields.AXES, *fields.NORMALS]
    if width == 6 and all(is_whole[3:]) and table[:, 3:].max() < 256 and not has_returns:
        return [*fields.AXES, *fields.COLOURS]
    return names


def notices(names: Sequence[str]) -> list[str]:
    """What to say of guessed names. Three columns alone can only be the coordinates."""
    notice = f"its columns were taken as {','.join(names)}; --columns names them"
    return [notice] if len(names) > 3 else []
