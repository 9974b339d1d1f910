"""One colour depth for the files of a survey, since a dark file alone suggests too low a one."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial

from ..data.clouds import CloudReader
from .catalog import Catalog

_VOXEL_SIZE, _GAP = 0.5, 50  # in metres. They stand in for those of a model that is yet to be made.


def share_colour_depth(clouds: Sequence[CloudReader], around: Callable[[int], list[int]]) -> None:
    """Sets `survey_white` to that of the survey's brightest cloud with colours of the same type.

    Args:
        around: the positions of a cloud's neighbours in its survey.
    """
    whites = {}
    for at, cloud in enumerate(clouds):
        with suppress(OSError, ValueError):  # It is reported when its points are needed.
            if cloud.colour_type is not None:
                whites[at] = cloud.own_white
    unvisited = set(whites) if len({*whites.values()}) > 1 else set()
    while unvisited:
        survey = set(pending := [min(unvisited)])
        while pending:
            found = set(around(pending.pop())) - survey
            survey |= found
            pending += found
        members = sorted(survey & whites.keys(), key=whites.__getitem__)
        deepest = {clouds[at].colour_type: whites[at] for at in members}
        for at in members:
            clouds[at].survey_white = deepest[clouds[at].colour_type]
        unvisited -= survey


def share_colour_depth_in_training(clouds: Sequence[CloudReader]) -> None:
    """The same for clouds that take no buffers, and so have no catalog yet."""
    with closing(Catalog(clouds, _VOXEL_SIZE, None, quiet=True)) as catalog:
        share_colour_depth(clouds, partial(catalog.survey, gap=_GAP))
