"""What a LAS header says of its points as a whole, gathered while they are written."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from ..records import Records
from .header import Parts


class Totals:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._by_return = np.zeros(16, np.int64)  # from return number 0, which is not valid
        self._corners: list[NDArray[np.float64]] = []
        self._times: list[float] = []

    def counting(self, batches: Iterable[Records]) -> Iterator[Records]:
        """Passes on the batches that are not empty."""
        mask = 0x0F if self._parts.point_layout()[0] > 5 else 0x07
        for records in filter(len, batches):
            self._by_return += np.bincount(records["bit_fields"] & mask, minlength=16)
            ends = np.array([(records[axis].min(), records[axis].max()) for axis in "XYZ"]).T
            self._corners += list(self._parts.coordinates(ends))
            if "gps_time" in (records.dtype.names or ()):
                self._times += [f.reduce(records["gps_time"]) for f in (np.fmin, np.fmax)]
            yield records

    def time_range(self) -> tuple[float, float]:
        times = [time for time in self._times if np.isfinite(time)]
        return min(times, default=0), max(times, default=0)

    def store(self, steps: int) -> None:
        """Puts them in the header, whose bounds are left if they are right to so many steps."""
        parts = self._parts
        parts.set_counts([self._by_return.sum(), *self._by_return[1:]])
        parts.set("time_range", *self.time_range()[::-1])
        if self._corners:
            true = np.array([np.min(self._corners, 0), np.max(self._corners, 0)])
            if not (np.abs(true - parts.bounds()) <= steps * np.abs(parts.get("scales"))).all():
                parts.set("bounds", *true[::-1].T.flat)
