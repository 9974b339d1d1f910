"""Synthetic aerial surveys: a small scene that is quick to learn, and a lidar simulator."""

from .pasting import paste_objects
from .photogrammetry import photogrammetric
from .shapes import BUILDING, GROUND, VEGETATION
from .simple import CLASSES, VEHICLE, survey
from .simulation import COVERS, TERRAINS, simulate

__all__ = [
    "BUILDING",
    "CLASSES",
    "COVERS",
    "GROUND",
    "TERRAINS",
    "VEGETATION",
    "VEHICLE",
    "paste_objects",
    "photogrammetric",
    "simulate",
    "survey",
]
