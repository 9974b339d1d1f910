"""The VLRs in which a LAS file records its coordinate system."""

from typing import TYPE_CHECKING

from .. import crs
from .header import HAS_WKT, Parts, Record

if TYPE_CHECKING:
    from pyproj import CRS

_WKT = (b"LASF_Projection", 2112)
_WKTS = (_WKT, (b"LASF_Projection", 4224), (b"liblas", 2112))  # the standard's, PDAL's and libLAS's
_KEYS, _KEY_NUMBERS, _KEY_TEXTS = ((b"LASF_Projection", n) for n in (34735, 34736, 34737))


def read(parts: Parts) -> crs.Found:
    """The file's system. A header flag says whether its WKT or its GeoTIFF keys take precedence."""
    text = next(filter(None, (crs.decoded(parts.find(kind)) for kind in _WKTS)), "")
    keys, numbers = parts.find(_KEYS) or b"", parts.find(_KEY_NUMBERS) or b""
    return crs.from_wkt_and_keys(text, keys, numbers, bool(parts.get("encoding") & HAS_WKT))


def store_as_wkt(parts: Parts, system: "CRS | None", is_new: bool) -> None:
    """Records the system as point formats 6 to 10 require. Unless it is new, its WKT is kept."""
    if system and (is_new or not (parts.get("encoding") & HAS_WKT and parts.find(_WKT))):
        parts.remove((*_WKTS, _KEYS, _KEY_NUMBERS, _KEY_TEXTS))
        parts.vlrs.append(Record(*_WKT, crs.to_wkt(system).encode() + b"\0"))
    parts.set("encoding", parts.get("encoding") | HAS_WKT)
