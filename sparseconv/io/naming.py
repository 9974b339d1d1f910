"""Names for the columns of a table: those that the user gives, or else a guess."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import fields

SAMPLE_ROWS = 1000  # at the start of a file, from which a guess is made
PTS_COLUMNS = {3: (), 4: ("intensity",), 6: fields.COLOURS, 7: ("intensity", *fields.COLOURS)}


def checked(columns: Sequence[str]) -> list[str]:
    """The user's names, with an empty one for each column to skip."""
    if isinstance(columns, str) or not all(isinstance(name, str) for name in columns):
        raise ValueError(
            f"columns must be a list of names such as ['x', 'y', 'z'], not {columns!r}"
        )
    names = ["" if name.strip() in ("_", "-") else name.strip() for name in columns]
    fields.check_distinct([name.casefold() for name in names if name])
    if not (axes := fields.find_all(names, fields.AXES)):
        raise ValueError(f"--columns must name x, y and z, but is {','.join(columns)}")
    for name in names:
        if name and name not in axes:
            fields.check_name(name)
    return names


def for_table(given: list[str], width: int, own: Sequence[str] = ()) -> list[str]:
    """A name for each of `width` columns, which the file itself may call `own`.

    The names that read a file also read its labelled copy, whose added columns keep their own.
    """
    added = [name for name in own[len(given) :] if name]
    if added and (agree(given, own) or added[0] == "confidence" or fields.label_fields(added[:1])):
        given = [*given, *own[len(given) :]]
        fields.check_distinct([name for name in given if name])
    if len(given) != width:
        raise ValueError(f"it has {width} columns, but --columns names {len(given)}")
    return given


def from_header(own: list[str], filled: list[int], axes: list[str]) -> list[str]:
    """A header's names, with its column's number for one that is missing or repeated."""
    names = list(own)
    for place, name in enumerate(own):
        if (own.count(name) > 1 and name not in axes) if name else place in filled:
            names[place] = f"{name or 'column'}_{place + 1}"
    fields.check_distinct([name for name in names if name])
    return names


def agree(given: list[str], own: Sequence[str]) -> bool:
    """Whether the file's own names start with the given ones."""
    return all(name in ("", known) for name, known in zip(given, own, strict=False))


def check_starts_with_x(sample: NDArray[Any]) -> None:
    """Refuses rows [N, columns] that start with a point number and three measurements."""
    if len(sample) < 2 or sample.shape[1] < 4:
        return
    has_fractions = (np.abs(np.modf(sample[:, :4])[0]) > 0).any(axis=0).tolist()
    is_raster = (sample[1:, 1] == sample[:-1, 1]).mean() > 0.9  # Its x counts along a row.
    is_counter = not is_raster and np.median(np.diff(sample[:, 0])) == 1
    if is_counter and has_fractions == [False, True, True, True]:
        rest = ",_" * (sample.shape[1] - 4)
        raise ValueError(
            "its first column seems to number the points; name its columns, as in "
            f"--columns id,x,y,z{rest}, or id,y,x,z{rest} if northing comes first"
        )


def guessed(sample: NDArray[np.float64], is_pts: bool, is_counted: bool) -> list[str]:
    """The usual names for rows of text [N, columns]. A true PTS file counts its points."""
    check_starts_with_x(sample)
    width, last = sample.shape[1], sample[:, -3:]
    lengths = np.linalg.norm(last, axis=1)
    is_unit = lengths.any() and ((abs(lengths - 1) < 0.025) | (lengths == 0)).all()
    if width == 6 and is_unit:
        return [*fields.AXES, *fields.NORMALS]
    # In "intensity, return, class" and its like, what stands in green's place is 1 to 7.
    has_returns = width > 4 and not is_counted and np.isin(last[:, 1], range(1, 8)).all()
    if is_pts and width in PTS_COLUMNS and not has_returns:
        return [*fields.AXES, *PTS_COLUMNS[width]]
    if width == 6 and np.isin(last, range(256)).all() and not has_returns:
        return [*fields.AXES, *fields.COLOURS]
    names = fields.numbered(width)
    return [*fields.AXES, "intensity", *names[4:]] if is_pts and width == 7 else names


def notices(names: Sequence[str]) -> list[str]:
    """What to say of guessed names. Coordinates alone, or with unit normals, leave no doubt."""
    if tuple(names[3:]) in ((), fields.NORMALS):
        return []
    return [f"its columns were taken as {','.join(names)}; --columns names them"]
