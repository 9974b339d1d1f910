"""The columns that a model needs, read from a file or a cloud in bounded memory."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..io import PointCloud, fields
from ..io.cloud import checked, label_field_of
from ..io.source import Source, open_cloud

Cloud = PointCloud | str | os.PathLike[str]
Records = NDArray[np.void]  # with the fields `points`, `values`, `code` and `row`

RETURNS = ("return_number", "number_of_returns")
_SAMPLE = 2**19


class Columns:
    """Each finite point of a cloud, with its attributes, its code and its row.

    Args:
        labelled: whether to read the codes, from `label_field` or the field with a usual name.
    """

    def __init__(
        self,
        cloud: Cloud | Source,
        attributes: Sequence[str],
        labelled: bool = False,
        label_field: str | None = None,
    ) -> None:
        if isinstance(cloud, PointCloud):
            whole = checked(cloud)
            self.name, self.fields = "the cloud", list(whole.attributes)
            self._chunks = lambda: iter([whole])
        else:
            source = cloud if isinstance(cloud, Source) else open_cloud(Path(cloud))
            self.name, self.fields, self._chunks = str(source.path), source.fields, source.chunks
        self.is_las = self.name.lower().endswith((".las", ".laz"))
        self._attributes, self._labelled, self._label_field = attributes, labelled, label_field
        for name in [*attributes, *([label_field] if labelled and label_field else [])]:
            if not fields.find(self.fields, name):
                raise ValueError(f"{self.name} lacks the field {name!r}; it has {self.fields}")
        if labelled and not (label_field or fields.label_fields(self.fields)):
            raise ValueError(
                f"{self.name} has no label field among {self.fields}; name it with --label-field"
            )
        layout = [("points", "f8", 3), ("row", "i8"), ("values", "f4", (len(attributes),))]
        self.dtype = np.dtype([*layout, ("code", "i4")], align=True)
        # These are known once the chunks have been read.
        self.rows, self.corner, self.sample = 0, np.full(3, np.inf), np.empty(0, self.dtype)

    def chunks(self) -> Iterator[Records]:
        """Also leaves the number of rows, the lowest corner, and an even sample of the records."""
        self.rows, self.sample, step = 0, self.sample[:0], 1
        for chunk in self._chunks():
            try:
                records = self._records(chunk)
            except ValueError as error:
                raise ValueError(f"{self.name}: {error}") from error
            self.rows += len(chunk.points)
            if len(records) == 0:
                continue
            self.corner = np.minimum(self.corner, [axis.min() for axis in records["points"].T])
            self.sample = joined(self.sample, records[::step])
            while len(self.sample) > _SAMPLE:
                self.sample, step = self.sample[::2], 2 * step
            yield records

    def _records(self, chunk: PointCloud) -> Records:
        records = np.zeros(len(chunk.points), self.dtype)
        records["points"], records["row"] = chunk.points, self.rows + np.arange(len(records))
        for column, name in enumerate(self._attributes):
            values = chunk.field(name)
            if values.dtype.kind not in "biuf" or values.size != len(records):
                raise ValueError(f"field {name!r} is not one number a point")
            records["values"][:, column] = values.reshape(-1)
        if self._labelled:  # Every chunk must use the field that the first did.
            self._label_field = self._label_field or label_field_of(chunk)
            records["code"] = chunk.labels(self._label_field).clip(-1, 2**31 - 1)
        finite = np.isfinite(chunk.points)
        return records if finite.all() else records[finite.all(1)]


def random_part(columns: Columns, limit: int, block: float, seed: Sequence[int]) -> Records:
    """All the records or, past `limit`, those in a random choice of square blocks. One pass."""
    salt = np.random.default_rng(seed).uniform(1, 1000, 2)
    kept, ranks = np.empty(0, columns.dtype), np.empty(0)
    for records in columns.chunks():
        position = records["points"][:, :2] / block
        # A block's rank is a hash. The block that is cut short loses a strip, not its density.
        blocks = np.floor(position)
        rank = np.floor(np.sin(blocks @ salt) * 2**40) % 2**20 + (position - blocks)[:, 0]
        kept, ranks = joined(kept, records), np.concatenate([ranks, rank])
        if len(kept) > limit:
            chosen = np.sort(np.argpartition(ranks, limit)[:limit])
            kept, ranks = take(kept, chosen), ranks[chosen]
    return kept


def take(records: Records, index: NDArray[Any]) -> Records:
    """`records[index]`, several times faster: NumPy would copy them field by field."""
    return _opaque(records).take(index).view(records.dtype)


def joined(first: Records, second: Records) -> Records:
    return np.concatenate([_opaque(first), _opaque(second)]).view(first.dtype)


def _opaque(records: Records) -> NDArray[np.void]:
    return records.view(np.dtype((np.void, records.dtype.itemsize)))
