"""Training labels, where a code may stand for any of several classes."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..classes import MAX_CODE, UNLABELLED, Class, to_labels
from .metrics import Scores


class Meaning(NamedTuple):
    """What a code stands for, in the files whose names match a pattern."""

    pattern: str
    code: int
    names: tuple[str, ...]  # of classes. With none, the code teaches nothing.

    @classmethod
    def parse(cls, text: str) -> "Meaning":
        left, equals, names = text.rpartition("=")
        pattern, _, code = (part.strip() for part in left.rpartition(":"))
        if not (equals and code.isdecimal() and len(code) < 10 and int(code) <= MAX_CODE):
            raise ValueError(
                f"any_of has {text!r}, but each must be CODE=CLASS,CLASS, as in "
                "1=vegetation,building, with FILES: before it if it is for some files only"
            )
        listed = (name.strip() for name in names.split(","))
        return cls(pattern or "*", int(code), tuple(filter(None, listed)))

    def covers(self, file: str) -> bool:
        return fnmatchcase(PurePath(file).name, self.pattern)


class Labels:
    """A label is a row of `allowed`: each class alone, and then each set that a code stands for.

    Args:
        any_of: the text of `Meaning`s. Of two for one code and file, the later holds.
    """

    def __init__(self, classes: Sequence[Class], any_of: Sequence[str] = ()) -> None:
        self._classes, names = classes, [known.name for known in classes]
        sets = [{name} for name in names]
        self._meanings: list[tuple[Meaning, int]] = []
        for meaning in map(Meaning.parse, any_of):
            if unknown := sorted({*meaning.names} - {*names}):
                raise ValueError(f"any_of names {unknown[0]!r}, but the classes are {names}")
            if meaning.names and {*meaning.names} not in sets:
                sets.append({*meaning.names})
            label = sets.index({*meaning.names}) if meaning.names else UNLABELLED
            self._meanings.append((meaning, label))
        self.allowed = np.array([[name in each for name in names] for each in sets])

    def of(self, file: str, codes: NDArray[Any]) -> NDArray[np.int64]:
        labels = to_labels(self._classes, codes)
        for meaning, label in self._meanings:
            if meaning.covers(file):
                labels[codes == meaning.code] = label
        return labels

    def score(
        self, scores: Scores, file: str, codes: NDArray[Any], predicted: NDArray[np.int64]
    ) -> None:
        """Adds some of a file's points."""
        labels = self.of(file, codes)
        is_set = labels >= len(self._classes)
        scores.add(np.where(is_set, UNLABELLED, labels), predicted)
        scores.add_loose(predicted[is_set], self.allowed[labels[is_set], predicted[is_set]])
