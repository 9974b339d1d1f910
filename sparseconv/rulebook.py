"""Which input row feeds which output row through which tap."""

from typing import NamedTuple

from torch import Tensor

from .cache import TableCache


class Rulebook(NamedTuple):
    """Two int32 neighbour tables, with -1 where a tap falls on no active site.

    Their shapes follow from the row counts alone, so building one needs no count from the device.
    """

    table: Tensor  # [taps, output rows]: the input row that each output row reads
    # [taps, input rows]: the output row that reads each input row. None if the window is centred
    # and both sides have the same sites, for then it is `table` with its taps in reverse order.
    reverse: Tensor | None
    mirrored: bool = False  # whether the tables are to be read from the last tap to the first
    # The row orders and schedules that a backend has worked out from each table.
    cache: TableCache | None = None
    reverse_cache: TableCache | None = None

    def tables(self) -> tuple[Tensor, Tensor | None, bool]:
        """What an operator takes: the rulebook less its caches."""
        return self.table, self.reverse, self.mirrored

    def reversed(self) -> "Rulebook":
        """The same pairs, from output to input."""
        if self.reverse is None:
            return Rulebook(self.table, None, not self.mirrored, self.cache)
        return Rulebook(self.reverse, self.table, self.mirrored, self.reverse_cache, self.cache)
