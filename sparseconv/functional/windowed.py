"""The output sites and the rulebook of any windowed layer."""

from typing import cast

from .. import checks
from ..checks import PerAxis
from ..metadata import Metadata
from ..rulebook import Rulebook
from ..tensor import SparseTensor
from ..window import Offsets, Window

SITES = ("reach", "parent")
Target = SparseTensor | Metadata | None


def regular_rules(
    x: SparseTensor, window: Window | Offsets, sites: str, target: Target
) -> tuple[Metadata, Rulebook]:
    checks.one_of("sites", sites, SITES)
    output = x.metadata._output_sites(window, sites) if target is None else target_sites(x, target)
    return output, x.metadata._rulebook(window, output)


def transposed_rules(
    x: SparseTensor, window: Window, output_padding: PerAxis, target: Target
) -> tuple[Metadata, Rulebook]:
    """Going back up to a target reuses the rulebook that came down from it."""
    extra = window.output_padding(output_padding)
    if target is None:
        shape = x.spatial_shape and window.transposed_shape(x.spatial_shape, extra)
        output = x.metadata._transposed_sites(window, shape)
    else:
        output = target_sites(x, target)
    return output, output._rulebook(window, x.metadata).reversed()


def offset_rules(x: SparseTensor, window: Offsets, target: Target) -> tuple[Metadata, Rulebook]:
    if target is None and max(window.stride) == 1:
        target = x.metadata
    return regular_rules(x, window, "parent", target)


def metadata_of(target: Target) -> Metadata:
    metadata = target.metadata if isinstance(target, SparseTensor) else target
    checks.instance("target", metadata, Metadata, "a SparseTensor or a Metadata")
    return cast(Metadata, metadata)


def target_sites(x: SparseTensor, target: Target) -> Metadata:
    metadata = metadata_of(target)
    checks.same_device("target", metadata.coords, "the input", x.coords)
    if metadata.dimensions != x.metadata.dimensions:
        raise ValueError(
            f"target has {metadata.dimensions} dimensions but the input has {x.metadata.dimensions}"
        )
    return metadata


def check_dimensions(x: SparseTensor, dimensions: int) -> None:
    if x.metadata.dimensions != dimensions:
        raise ValueError(
            f"this layer is {dimensions}-dimensional, so coords needs {1 + dimensions} columns, "
            f"the sample index first, but has {x.coords.shape[1]}"
        )
