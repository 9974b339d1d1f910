"""The header of a PLY file, which lists its elements and their properties."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

NAMES = {
    "int8": "char",
    "uint8": "uchar",
    "int16": "short",
    "uint16": "uint16",  # Open3D passes over a property that is called ushort.
    "int32": "int",
    "uint32": "uint",
    "float32": "float",
    "float64": "double",
}
_TYPES = {spelling: name for name in NAMES for spelling in (name, NAMES[name])} | {
    "ushort": "uint16"
}
_TYPES |= {name: name for name in ("int64", "uint64", "float16")}  # Not standard, but written.
ORDERS: dict[str, Literal["=", "<", ">"]] = {
    "ascii": "=",
    "binary_little_endian": "<",
    "binary_big_endian": ">",
}


class Property(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    length_type: np.dtype[Any] | None = None  # if it is a list, which starts with its length


@dataclass
class Element:
    name: str
    count: int
    last_line: int  # of its part of the header
    properties: list[Property] = field(default_factory=list)

    @property
    def has_lists(self) -> bool:
        return any(each.length_type is not None for each in self.properties)


def parse(header: list[bytes]) -> tuple[str, list[Element]]:
    encoding, elements = "", list[Element]()

    def dtype(name: str) -> np.dtype[Any]:
        return np.dtype(_TYPES[name]).newbyteorder(ORDERS[encoding])

    for number, line in enumerate(header):
        match line.decode("utf-8-sig", errors="replace").split():
            case [] | ["ply" | "comment" | "obj_info" | "end_header", *_]:
                continue
            case ["format", encoding, _] if encoding in ORDERS:
                continue
            case ["element", name, count] if encoding and count.isdecimal():
                elements.append(Element(name, int(count), number))
            case ["property", kind, *words] if elements and words and kind in _TYPES:
                elements[-1].properties.append(Property(" ".join(words), dtype(kind)))
            case ["property", "list", length, kind, name, *_] if (
                elements and length in _TYPES and kind in _TYPES
            ):
                elements[-1].properties.append(Property(name, dtype(kind), dtype(length)))
            case words:
                raise ValueError(f"line {number + 1}, {' '.join(words)[:60]!r}, is not PLY")
        elements[-1].last_line = number
    if not any(element.name == "vertex" for element in elements):
        raise ValueError("it has no vertex element")
    return encoding, elements
