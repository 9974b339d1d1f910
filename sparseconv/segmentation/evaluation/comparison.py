"""Scoring labelled files against reference files of the same points, with no model."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ...io.formats import format_of, is_cloud, is_label_file
from ...io.source import open_cloud, open_labels
from ...notices import notice, notice_once_each
from ..classes import MAX_CLASSES, MAX_CODE, Class, classes_found, noise_codes, to_labels
from ..data.clouds import CloudReader, ReadOptions, Records, among, joined, take
from ..data.failures import OnError, successes
from .dtm_error import GroundPair, scored_codes
from .metrics import DtmError, Scores

_TOLERANCE = 0.011  # Another tool may round a point to the centimetre.
_DEGREE = 1e5  # metres, roughly

Matches = Iterator[tuple[Records, NDArray[np.int32]]]  # a reference's records, the other's codes
_Result = TypeVar("_Result")


class Pair:
    """A labelled file, and the reference that holds the truth about its points."""

    def __init__(
        self,
        labelled: Path,
        reference: Path,
        classes: Sequence[Class] | None,
        label_field: str | None = None,
        reference_field: str | None = None,
        columns: Sequence[str] | None = None,
        exclude: Sequence[int] = (),
        units: str | None = None,
        crs: str | None = None,
    ) -> None:
        # `columns` is for whichever of the two can take it. If neither can, opening says so.
        takers = [
            path
            for path in (labelled, reference)
            if is_cloud(path) and format_of(path).takes_columns
        ]
        given, truth = (
            open_labels(path, reference, columns)
            if is_label_file(path)
            else open_cloud(path, columns if path in takers or not takers else None)
            for path in (labelled, reference)
        )
        # A labelled file is scored on all that its reference shows, even where it says noise.
        everything = ReadOptions(noise=(), hides_withheld=False)
        shown = ReadOptions(units=units, exclude=exclude, noise=noise_codes(classes), crs=crs)
        self.labelled = CloudReader(given, (), True, label_field, everything)
        self.reference = CloudReader(truth, (), True, reference_field, shown)
        is_angles = self.reference.stated.kind == "angles"
        self._tolerance = _TOLERANCE / np.array([_DEGREE if is_angles else 1] * 2 + [1])

    def gathered(self, gather: Callable[[Matches], _Result]) -> _Result:
        """What `gather` makes of the points. It is called afresh if their orders differ."""
        try:
            result = gather(self._in_order())
        except _Reordered:
            result = gather(self._by_position())
        self.labelled.drop_sample()
        self.reference.drop_sample()
        if self.reference.rows < self.labelled.rows:
            notice(
                f"{self.reference.name} has only {self.reference.rows:,} of the "
                f"{self.labelled.rows:,} points of {self.labelled.name}; the rest are left out"
            )
        return result

    def _in_order(self) -> Matches:
        chunks, held = self.labelled.chunks(), np.empty(0, self.labelled.dtype)
        for truth in self.reference.chunks():
            while not len(held) or held["row"][-1] < truth["row"][-1]:
                if (more := next(chunks, None)) is None:
                    raise _Reordered
                held = joined(held[held["row"].searchsorted(truth["row"][0]) :], more)
            twins = take(held, held["row"].searchsorted(truth["row"]))
            if (abs(twins["points"] - truth["points"]) > self._tolerance).any():
                raise _Reordered
            yield truth, twins["code"]
        for _ in chunks:  # so that its rows are counted
            pass

    def _by_position(self) -> Matches:
        """For points in any order, as in a COPC file.

        It holds the labelled file whole, and a row and a code for each point of the reference.
        """
        from scipy.spatial import KDTree

        parts = [
            (each["points"] / self._tolerance, each["code"].copy())
            for each in self.labelled.chunks()
        ]
        points = np.concatenate([np.empty((0, 3)), *(part[0] for part in parts)])
        codes = np.concatenate([np.empty(0, np.int32), *(part[1] for part in parts)])
        del parts
        # A KD-tree cannot split equal points, and each query near them would visit them all.
        points, given_places = _distinct(points)
        tree = KDTree(points, balanced_tree=False)
        places, true_codes = [np.empty(0, np.int64)], [codes[:0]]
        for truth in self.reference.chunks():
            gaps, rows = tree.query(truth["points"] / self._tolerance, distance_upper_bound=2)
            if np.isinf(gaps).any():
                place = ", ".join(f"{v:.10g}" for v in truth["points"][np.isinf(gaps).argmax()])
                raise ValueError(
                    f"{self.labelled.name} lacks the point ({place}) of {self.reference.name}; "
                    "they must hold the same points, in one coordinate system"
                )
            places.append(rows)
            true_codes.append(truth["code"].copy())
        given = _paired(np.concatenate(places), np.concatenate(true_codes), given_places, codes)
        for truth in self.reference.chunks():
            yield truth, given[: len(truth)]
            given = given[len(truth) :]


def _distinct(points: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """The different points, and each one's row among them. `np.unique` is far slower on rows."""
    order = np.lexsort(points.T)
    points, is_new = points[order], np.ones(len(points), bool)
    is_new[1:] = (points[1:] != points[:-1]).any(1)
    rows = np.empty(len(points), np.int64)
    rows[order] = is_new.cumsum() - 1
    return points[is_new], rows


def _paired(
    true_places: NDArray[np.int64],
    true_codes: NDArray[np.int32],
    places: NDArray[np.int64],
    codes: NDArray[np.int32],
) -> NDArray[np.int32]:
    """The given code for each true point. Points at one place pair off in order of code."""
    order, true_order = np.lexsort((codes, places)), np.lexsort((true_codes, true_places))
    places, true_places = places[order], true_places[true_order]
    rank = np.arange(len(true_places)) - true_places.searchsorted(true_places)
    first, last = places.searchsorted(true_places), places.searchsorted(true_places, "right") - 1
    result = np.empty_like(true_codes)
    result[true_order] = codes[order[np.minimum(first + rank, last)]]
    return result


class _Reordered(Exception):
    """The files do not have the same points in the same rows."""


def compare(
    pairs: Sequence[Pair], classes: Sequence[Class] | None, on_error: OnError | None = None
) -> Scores:
    """Without `classes`, each code that is found is one, but for a LAS file's 0."""
    opened = [each for pair in pairs for each in (pair.labelled, pair.reference)]
    notice_once_each(remark for each in opened for remark in each.guesses())
    found = dict(
        successes(lambda pair: (pair.labelled.name, _measured(pair, classes)), pairs, on_error)
    )
    counts = {name: each for name, (each, _) in found.items()}
    classes = classes or _classes_among(counts, all(pair.reference.is_las for pair in pairs))
    scores = Scores(classes)
    for name, (pairs_of_codes, dtm) in found.items():
        own = Scores(classes)
        own.dtm = dtm
        truth, predicted = to_labels(
            classes, np.array([*pairs_of_codes], np.int64).reshape(-1, 2)
        ).T
        own.add(truth, predicted, np.array([*pairs_of_codes.values()], np.int64))
        scores.include(name, own)
    if not scores.points.any():
        raise ValueError("no point of the reference files has a code of these classes")
    return scores


def _measured(
    pair: Pair, classes: Sequence[Class] | None
) -> tuple[Counter[tuple[int, int]], DtmError]:
    """The points of each true code and given code, and the error of the DTM."""
    terrain = scored_codes(classes, pair.reference.is_las)

    def gather(parts: Matches) -> tuple[Counter[tuple[int, int]], DtmError]:
        found, frame = Counter[tuple[int, int]](), pair.reference.stated
        with closing(GroundPair()) as grounds:
            for truth, codes in parts:
                both = np.stack([truth["code"], codes], 1).view(np.int64)
                keys, counts = np.unique(both, return_counts=True)
                pairs = ((a, b) for a, b in keys.view(np.int32).reshape(-1, 2).tolist())
                found.update(dict(zip(pairs, counts.tolist(), strict=True)))
                if terrain:
                    frame = frame if frame.zone else frame.near(truth["points"])
                    points = frame.to_metres(truth["points"])
                    grounds.add(points, among(truth["code"], terrain), among(codes, terrain))
            return found, grounds.error()

    return pair.gathered(gather)


def _classes_among(counts: Mapping[str, Counter[tuple[int, int]]], is_las: bool) -> list[Class]:
    found = {code for pairs in counts.values() for pair in pairs for code in pair}
    classes = classes_found((code for code in found if is_las <= code <= MAX_CODE), is_las)
    if len(classes) > MAX_CLASSES:
        raise ValueError(f"the files have {len(classes)} codes; name the classes with `classes=`")
    return classes
