"""The settings of convolutions. Only `kmap_mode` and `downsample_mode` change a result."""

from enum import Enum
from typing import Any

from ... import checks

KMAP_MODES, DOWNSAMPLE_MODES = ("hashmap_on_the_fly", "hashmap"), ("spconv", "minkowski")


class Dataflow(Enum):
    ImplicitGEMM = 0
    GatherScatter = 1
    FetchOnDemand = 2
    CodedCSR = 3


class ConvMode(Enum):
    mode0 = 0
    mode1 = 1
    mode2 = 2


class AttributeDict(dict[str, Any]):
    """Its entries are also its attributes."""

    def __init__(self, *entries: Any, **more: Any) -> None:
        super().__init__(*entries, **more)
        self.__dict__ = self

    def copy(self) -> "AttributeDict":
        return AttributeDict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return AttributeDict, (dict(self),)


_DEFAULT = AttributeDict(
    dataflow=Dataflow.ImplicitGEMM,
    ifsort=False,
    kmap_mode=KMAP_MODES[0],
    downsample_mode=DOWNSAMPLE_MODES[0],
    split_mask_num=1,
    split_mask_num_bwd=3,
    epsilon=0.0,
    mm_thresh=0,
    FOD_fusion=True,
)
# As in the original, no layer reads the last three.
_state: dict[str, Any] = {
    "config": None,
    "kmap": KMAP_MODES[0],
    "downsample": DOWNSAMPLE_MODES[0],
    "conv": ConvMode.mode0,
}


def get_default_conv_config(conv_mode: Any = ConvMode.mode0, training: bool = False) -> Any:
    """The one object that layers fall back on, so a change to it reaches them."""
    return _DEFAULT


def get_global_conv_config() -> Any:
    return _state["config"]


def set_global_conv_config(conv_config: Any) -> None:
    _state["config"] = conv_config


def clear_global_conv_config() -> None:
    _state["config"] = None


def get_kmap_mode() -> str:
    return _state["kmap"]


def set_kmap_mode(kmap_mode: str) -> None:
    checks.one_of("kmap_mode", kmap_mode, KMAP_MODES)
    _state["kmap"] = kmap_mode


def get_downsample_mode() -> str:
    return _state["downsample"]


def set_downsample_mode(downsample_mode: str) -> None:
    checks.one_of("downsample_mode", downsample_mode, DOWNSAMPLE_MODES)
    _state["downsample"] = downsample_mode


def get_conv_mode() -> ConvMode:
    return _state["conv"]


def set_conv_mode(conv_mode: ConvMode | int) -> None:
    _state["conv"] = ConvMode(conv_mode)


def modes_of(config: Any) -> tuple[str, str]:
    """The `kmap_mode` and `downsample_mode` of a layer that has this config, or None."""
    config = config or _state["config"] or _DEFAULT
    kmap = config.get("kmap_mode", _DEFAULT["kmap_mode"])
    downsample = config.get("downsample_mode", _DEFAULT["downsample_mode"])
    if kmap not in KMAP_MODES or downsample not in DOWNSAMPLE_MODES:
        checks.one_of("kmap_mode", kmap, KMAP_MODES)
        checks.one_of("downsample_mode", downsample, DOWNSAMPLE_MODES)
    return kmap, downsample
