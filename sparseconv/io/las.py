"""LAS and LAZ files, through laspy."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import checks
from .cloud import PointCloud
from .files import replacing

_MINOR_VERSION_AT = 25


def read(path: str | os.PathLike[str]) -> PointCloud:
    """A LAS, LAZ or COPC file's points, and its other fields under laspy's names."""
    return LasFile(Path(path)).cloud()


class LasFile:
    """A file held whole, so that it can be written again with other classes."""

    def __init__(self, path: Path) -> None:
        import laspy  # On first use, so that `import sparseconv` needs only torch and NumPy.

        self._path = path
        with path.open("rb") as stream:
            try:
                reader = laspy.LasReader(stream, closefd=False)
                _check_header(reader.header, path.stat().st_size)
                self._las = reader.read()
            except Exception as error:  # laspy and lazrs raise many kinds.
                raise ValueError(f"{path} is not a whole LAS or LAZ file: {error}") from error

    @property
    def highest_code(self) -> int:
        return 31 if self._las.point_format.id < 6 else 255

    def check_writable(self) -> None:
        if self._las.header.global_encoding.waveform_data_packets_internal:
            raise ValueError(f"{self._path} holds waveforms, which would be lost in writing it")

    def cloud(self) -> PointCloud:
        names = [n for n in self._las.point_format.dimension_names if n not in ("X", "Y", "Z")]
        return PointCloud(self._las.xyz, {name: np.array(self._las[name]) for name in names})

    def write(self, path: Path, classification: NDArray[Any]) -> None:
        """Compressed if `path` ends in .laz. A COPC file loses its index and becomes plain."""
        import laspy

        las = self._las
        las.classification = classification
        for records in (las.vlrs, las.evlrs or []):
            # As plain bytes, or laspy would reset the ranges that extra fields declare.
            records[:] = [
                laspy.VLR(r.user_id, r.record_id, r.description, r.record_data_bytes())
                for r in records
                if r.user_id not in ("copc", "laszip encoded")
            ]
        minor = las.header.version.minor
        if minor == 0:  # laspy writes no LAS 1.0, but 1.1 has the same layout.
            las.header.version = laspy.header.Version(1, 1)
        compress = path.suffix.lower() == ".laz"
        with replacing(path) as partial, partial.open("wb") as stream:
            # "ignore" lets through header text that is not ASCII, byte for byte.
            options = {"closefd": False, "encoding_errors": "ignore"}
            with laspy.LasWriter(stream, las.header, compress, **options) as writer:
                writer.write_points(las.points)
                if las.evlrs:
                    writer.write_evlrs(las.evlrs)
            stream.seek(_MINOR_VERSION_AT)
            stream.write(bytes([minor]))


def _check_header(header: Any, file_size: int) -> None:
    """laspy would allocate for any count, and return a cut file's points as if they were all."""
    size = header.point_count * header.point_format.size
    if not header.are_points_compressed and header.offset_to_point_data + size > file_size:
        raise ValueError(f"it ends before the {header.point_count:,} points that its header counts")
    spare = (header.start_of_first_evlr or file_size) - header.offset_to_point_data
    if header.point_count == 0 and spare > 64:  # An empty LAZ file has a small chunk table.
        raise ValueError(f"its header counts no points, but {spare:,} bytes of them follow")
    if not np.isfinite([header.scales, header.offsets]).all():
        raise ValueError("its scales or offsets are not finite numbers")
    checks.fits_in_memory(f"its {header.point_count:,} points", size, "split it into tiles")
