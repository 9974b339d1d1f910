"""Mapping a model's labels to the class codes and heights that a file is given."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...io.las.dimensions import OVERLAP
from ...notices import notice
from ..classes import Class, written_codes
from ..data.clouds import Records, among
from ..model.network import Segmenter
from .inference import Prediction
from .options import PredictOptions
from .output_fields import check_output_fields

UNCLASSIFIED = (0, 1)
GROUND = 2
VEGETATION = (3, 4, 5)  # low, medium and high
VEGETATION_HEIGHTS = (0.5, 2.0)  # in metres, where medium and high begin


class CodeMapping:
    """Making one raises if the model cannot give what the options ask for."""

    def __init__(self, model: Segmenter, options: PredictOptions) -> None:
        self.options, classes = options, model.classes
        check_output_fields(model.attributes, options.label_field, options.probability_field)
        self.codes = written_codes(classes)
        self._replaceable = [*UNCLASSIFIED, *(options.only or ()), *self.codes.tolist()]
        if options.las14 and OVERLAP in self.codes and not options.label_field:
            raise ValueError(f"the model writes the code {OVERLAP}, which LAS 1.4 reserves")
        self._replaceable += [OVERLAP] * options.las14  # The overlap flag takes its place.
        for known in classes:  # The heights of vegetation are one class, whichever is written.
            if known.codes[0] in VEGETATION:
                self._replaceable += {*known.codes} & {*VEGETATION}
        self._ground, self._vegetation = _ground_class(classes), _vegetation_class(classes)
        self._splits = options.vegetation_heights
        if self._splits is not None and self._vegetation is None:
            raise ValueError("to be split by height, one class must have the codes 3, 4 and 5")
        can_split = None not in (self._ground, self._vegetation)
        if self._splits is None and can_split and model.spec.far_context:
            self._splits = VEGETATION_HEIGHTS
        self.needs_heights = options.height_above_ground or self._splits is not None
        if not self.needs_heights:
            return
        if self._ground is None:
            names = ", ".join(known.name for known in classes)
            raise ValueError(f"heights need a class named ground or of code 2; there are {names}")
        name, self._ground_codes = classes[self._ground]
        if hidden := {*options.exclude}.intersection(self._ground_codes):
            notice(
                f"Heights will be wrong if the excluded code {min(hidden)} is the ground; "
                "`keep=` leaves it alone and measures from it"
            )
        if name.casefold() != "ground":
            notice(f"Heights are measured from the class {name}, as its code is {GROUND}")

    def are_unknown(self, codes: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which codes the model cannot write. A negative one, like 0 and 1, says nothing."""
        return (codes >= 0) & ~among(codes, self._replaceable)

    def is_ground(self, records: Records, labels: NDArray[np.int64]) -> NDArray[np.bool_]:
        """By a point's present code if the user keeps that, or else by its label."""
        result, codes = labels == self._ground, records["code"]
        if self.options.keeps_some:
            return np.where(self.options.stay(codes), among(codes, self._ground_codes), result)
        return result

    def codes_of(self, part: Prediction) -> NDArray[Any]:
        codes = np.where(part.noise, part.noise, self.codes[part.labels])
        if self._splits is not None and part.heights is not None:
            rows = np.flatnonzero(part.labels == self._vegetation)
            # With no ground to measure from, the height is NaN, and that sorts as high.
            codes[rows] = VEGETATION[0] + np.searchsorted(self._splits, part.heights[rows], "right")
        return codes

    def heights_of(self, part: Prediction) -> NDArray[np.float64]:
        assert part.heights is not None
        return np.where(self.is_ground(part.records, part.labels), 0, part.heights)


def _ground_class(classes: Sequence[Class]) -> int | None:
    named = (at for at, known in enumerate(classes) if known.name.casefold() == "ground")
    coded = (at for at, known in enumerate(classes) if known.codes[0] == GROUND)
    return next(named, next(coded, None))


def _vegetation_class(classes: Sequence[Class]) -> int | None:
    return next((at for at, known in enumerate(classes) if {*VEGETATION} <= {*known.codes}), None)
