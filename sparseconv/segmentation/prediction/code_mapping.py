"""Mapping a model's labels to the class codes and heights that a file is given."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...io.las.dimensions import OVERLAP
from ...notices import notice
from ..classes import GROUND, UNCLASSIFIED, Class, ground_class, terrain_codes, written_codes
from ..data.clouds import Records, among
from ..model.network import Segmenter, core_classes
from .inference import Prediction
from .options import PredictOptions
from .output_fields import check_output_fields

VEGETATION = (3, 4, 5)  # low, medium and high
VEGETATION_HEIGHTS = (0.5, 2.0)  # in metres, where medium and high begin


class CodeMapping:
    """Making one raises if the model cannot give what the options ask for."""

    def __init__(self, model: Segmenter, options: PredictOptions) -> None:
        self.options, classes = options, model.classes
        check_output_fields(model.attributes, options.label_field, options.probability_field)
        self.codes = written_codes(classes)[options.output_labels(model)]
        # A file's own water, wires or bridges are better evidence than a model's extra classes.
        usual = [known.codes[0] for known in core_classes(model)]
        self._replaceable = [0, UNCLASSIFIED, *(options.only or ()), *usual]
        if options.las14 and OVERLAP in self.codes and not options.label_field:
            raise ValueError(f"the model writes the code {OVERLAP}, which LAS 1.4 reserves")
        self._replaceable += [OVERLAP] * options.las14  # The overlap flag takes its place.
        for known in classes:  # The heights of vegetation are one class, whichever is written.
            if known.codes[0] in VEGETATION:
                self._replaceable += {*known.codes} & {*VEGETATION}
        self._ground, self._vegetation = _ground_class(classes), _vegetation_class(classes)
        self._splits = None if options.vegetation_heights is None else [*options.vegetation_heights]
        if self._splits is not None and self._vegetation is None:
            raise ValueError("to be split by height, one class must have the codes 3, 4 and 5")
        can_split = None not in (self._ground, self._vegetation)
        if self._splits is None and can_split and model.spec.far_context:
            self._splits = [*VEGETATION_HEIGHTS]
        self.needs_ground = bool(options.height_above_ground or self._splits or options.dtm)
        if not self.needs_ground:
            return
        if self._ground is None:
            names = ", ".join(known.name for known in classes)
            raise ValueError(f"heights need a class named ground or of code 2; there are {names}")
        name, codes = classes[self._ground]
        self._terrain = terrain_codes(classes[self._ground], is_asprs=codes[0] == GROUND)
        if hidden := {*options.exclude}.intersection(codes):
            notice(
                f"Heights will be wrong if the excluded code {min(hidden)} is the ground; "
                "`keep=` leaves it alone and measures from it"
            )
        if name.casefold() != "ground":
            notice(f"Heights are measured from the class {name}, as its code is {GROUND}")

    def stay(self, codes: NDArray[Any], are_replaced: bool) -> NDArray[np.bool_]:
        """Which of a file's codes stay: those that the user keeps, and unknown ones.

        Args:
            are_replaced: whether the labels are written over these codes.
        """
        stays = self.options.stay(codes)
        if are_replaced and not self.options.replace_unknown:  # A negative code, like 0, is none.
            stays |= (codes >= 0) & ~among(codes, self._replaceable)
        return stays

    def is_ground(
        self, records: Records, labels: NDArray[np.int64], are_replaced: bool
    ) -> NDArray[np.bool_]:
        """Which points the surface is made of, by the code that each is delivered with."""
        result = np.append(among(self.codes, self._terrain), False).take(labels)
        rows = np.flatnonzero(self.stay(records["code"], are_replaced))
        result[rows] = among(records["code"][rows], self._terrain)
        return result

    def codes_of(self, part: Prediction) -> NDArray[Any]:
        """Vegetation that is split by height is high, until it has been measured."""
        codes = np.where(self.is_split(np.arange(len(self.codes))), VEGETATION[-1], self.codes)
        return np.where(part.noise, part.noise, codes.take(part.labels))

    def is_split(self, labels: NDArray[np.int64]) -> NDArray[np.bool_]:
        return labels == self._vegetation if self._splits else np.zeros(len(labels), bool)

    def split(self, codes: NDArray[Any], heights: NDArray[np.float64]) -> NDArray[Any]:
        """What `codes_of` gave, once the heights are known."""
        if not self._splits:
            return codes
        lower = (heights < self._splits[0]).astype(codes.dtype) + (heights < self._splits[1])
        return codes - lower * (codes == VEGETATION[-1])


def _ground_class(classes: Sequence[Class]) -> int | None:
    coded = (at for at, known in enumerate(classes) if known.codes[0] == GROUND)
    return next(coded, None) if (named := ground_class(classes)) is None else named


def _vegetation_class(classes: Sequence[Class]) -> int | None:
    return next((at for at, known in enumerate(classes) if {*VEGETATION} <= {*known.codes}), None)
