"""Between a graph's plain tensors and the sparse tensors of each library."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import checks
from ..compat import minkowski, sparseconvnet, spconv, torchsparse, torchsparse1
from ..compat.minkowski.rows import Rows
from ..compat.sparseconvnet.tensor import from_native, to_native
from ..compat.torchsparse_common.tensor import Voxels
from ..coordinates import checked_sites
from ..tensor import SparseTensor


class Inputs(NamedTuple):
    """A graph's inputs. All have a row for each site or point."""

    examples: dict[str, Tensor]  # by name, on the CPU
    arguments: Callable[..., tuple[Any, ...]]  # makes the model's from such tensors


def inputs_like(example: Any, model: torch.nn.Module) -> Inputs:
    if isinstance(example, tuple) and len(example) == 1 and not isinstance(example[0], Tensor):
        example = example[0]  # torch's own exporters take the arguments in a tuple.
    if isinstance(example, tuple):
        given = inspect.signature(model.forward).bind(*example).arguments
        tensors = {name: checks.tensor(f"the example's {name}", v) for name, v in given.items()}
        return Inputs(_on_cpu(tensors), lambda *arguments: arguments)
    if isinstance(example, list):
        return _for_input_layer(example, model)
    if (parts := _parts(example)) is None:
        raise TypeError(
            "example must be a SparseTensor of ours or of a drop-in, or a tuple of the model's "
            f"arguments, not {checks.kind_of(example)}"
        )
    named = _on_cpu({"features": parts[0], "coords": parts[1]})
    return Inputs(named, lambda features, coords: (_rebuilt(example, features, coords),))


def outputs_of(result: Any, name: str = "output") -> dict[str, Tensor]:
    """A graph's outputs. Those in lists and dictionaries are named by their places and keys."""
    if isinstance(result, Tensor):
        return {name: result}
    if (parts := _parts(result)) is not None:
        return {name: parts[0], f"{name}_coords": parts[1]}
    if isinstance(result, (list, tuple, Mapping)):
        entries = result.items() if isinstance(result, Mapping) else enumerate(result)
        found = [outputs_of(value, f"{name}_{key}") for key, value in entries if value is not None]
        return {key: tensor for each in found for key, tensor in each.items()}
    raise TypeError(f"a graph can give only tensors, but {name} is {checks.kind_of(result)}")


@contextlib.contextmanager
def own_global_caches() -> Iterator[None]:
    """Keeps a trace out of the caches that two of the libraries can share among all tensors."""
    manager = minkowski.global_coordinate_manager()
    cache = torchsparse.tensor.get_global_tensor_cache()
    minkowski.clear_global_coordinate_manager()
    torchsparse.tensor.clear_global_tensor_cache()
    try:
        yield
    finally:
        minkowski.set_global_coordinate_manager(manager)
        torchsparse.tensor.set_global_tensor_cache(cache)


def _parts(x: Any) -> tuple[Tensor, Tensor] | None:
    """A sparse tensor's features, and its coordinates with the sample index first."""
    if isinstance(x, sparseconvnet.SparseConvNetTensor):
        x = to_native(x)
    if isinstance(x, SparseTensor):
        return x.features, x.coords
    if isinstance(x, spconv.SparseConvTensor):
        return x.features, x.indices.int()
    if isinstance(x, Rows):
        return x.features, x.coordinates
    if isinstance(x, Voxels):
        return x.feats, (x.coords if x.sample_column == 0 else x.coords.roll(1, 1)).int()
    return None


def _rebuilt(x: Any, features: Tensor, coords: Tensor) -> Any:
    """A tensor of the same library and settings as `x`, with nothing cached."""
    if isinstance(x, SparseTensor):
        return SparseTensor(features, coords, spatial_shape=x.spatial_shape, stride=x.stride)
    if isinstance(x, sparseconvnet.SparseConvNetTensor):
        return from_native(_rebuilt(to_native(x), features, coords))
    if isinstance(x, spconv.SparseConvTensor):
        return spconv.SparseConvTensor(features, coords, x.spatial_shape, _samples_in(coords))
    if isinstance(x, Rows):
        is_field = isinstance(x, minkowski.TensorField)
        kind = minkowski.TensorField if is_field else minkowski.SparseTensor
        return kind(features, coords, x.tensor_stride, quantization_mode=x.quantization_mode)
    if isinstance(x, torchsparse1.SparseTensor):
        return torchsparse1.SparseTensor(features, coords.roll(-1, 1), x.stride)
    bounds = x.spatial_range and (_samples_in(coords), *x.spatial_range[1:])
    return torchsparse.SparseTensor(features, coords, x.stride, bounds)


def _for_input_layer(example: list[Any], model: torch.nn.Module) -> Inputs:
    """From SparseConvNet's `[coords, features]`, whose sample index is last or left out."""
    layers = [each for each in model.modules() if isinstance(each, sparseconvnet.InputLayer)]
    if not layers or len(example) < 2:
        raise TypeError(
            "a list is the [coords, features] of a model with SparseConvNet's InputLayer; give any "
            "other model's arguments as a tuple"
        )
    features = checks.tensor("features", example[1], "N", "C")
    coords = checks.tensor("coords", example[0], "N", "D or D + 1").int()
    if coords.shape[1] == layers[0].dimension:
        coords = torch.nn.functional.pad(coords, (0, 1))
    named = _on_cpu({"features": features, "coords": coords.roll(1, 1)})
    return Inputs(named, lambda f, c: ([c.roll(-1, 1), f],))


def _on_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().cpu() for name, tensor in tensors.items()}


def _samples_in(coords: Tensor) -> Any:
    return checked_sites(coords, None, None)[1]
