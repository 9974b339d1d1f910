"""The real sites that the aerial model learns from, and what their publishers' codes mean."""

import os
from pathlib import Path
from typing import NamedTuple


class Site(NamedTuple):
    """Tiles that adjoin are one site."""

    name: str
    files: str  # a pattern, under SPARSECONV_DATA
    fold: int  # The sites of one fold are left out together, to be scored.
    copies: int = 6  # how much it counts in training. Large and plain sites count less.
    any_of: tuple[str, ...] = ()  # its codes that differ from those of settings.toml

    def paths(self) -> list[Path]:
        paths = sorted(Path(os.environ.get("SPARSECONV_DATA", "")).glob(self.files))
        if not paths:
            raise SystemExit(f"SPARSECONV_DATA must hold {self.files}; see docs/aerial.md")
        return paths


_NOT_GROUND = ("1=vegetation,building,other",)
_NOT_BUILDING = ("1=ground,vegetation,other",)

FOLDS = 0, 1
SITES = [
    Site("ign_urban", "lidar/train/test_data_*", 0, any_of=("64=building,other",)),
    Site("ign_rural", "lidar/train/tile_splitted_*", 1),
    Site("autzen", "sites/train/autzen_feet.laz", 0, 4, ("1=",)),  # Its 1 is anything at all.
    Site("bridge", "sites/train/bridge.laz", 0, any_of=("65=other",)),
    Site("copse", "sites/train/copse.laz", 1),
    Site("denmark", "sites/train/denmark.laz", 1, 4, ("4=",)),  # Its 4 lies on the ground.
    Site("dutch_water", "sites/train/dutch_water.laz", 1, 2, (*_NOT_GROUND, "26=building,other")),
    Site("farmland", "sites/train/farmland.laz", 0, 1),
    Site("hexbin", "sites/train/hexbin.las", 1, 12, _NOT_GROUND),
    Site("nebraska", "sites/train/nebraska_feet.las", 1, 3),
    Site("one_roof", "sites/train/one_roof.las", 0, 3),
    Site("st_barth", "sites/train/st_barth.laz", 1, any_of=_NOT_BUILDING),
    Site("suburb", "sites/train/suburb_*", 0, any_of=("1=vegetation,other",)),
    Site("thin_country", "sites/train/thin_country.laz", 0),
    Site("thin_forest", "sites/train/thin_forest.laz", 0, 3),
    Site("thin_town", "sites/train/thin_town.laz", 1),
    Site("us_crop", "sites/train/us_crop_feet.las", 1, any_of=_NOT_GROUND),
    Site("us_forest", "sites/train/us_forest.laz", 0, 4, _NOT_BUILDING),
    Site("village", "sites/train/village.laz", 1, any_of=_NOT_BUILDING),
]
