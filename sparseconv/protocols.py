"""How sparse tensors pass through torch's pytrees, its safe loader and its loader workers."""

import math
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .backends.memo import memo, recall
from .metadata import Family, Metadata
from .ops.registry import is_unobserved
from .tensor import SparseTensor

_NAMES = "features", "coords", "batch_size"


def _flatten(x: SparseTensor) -> tuple[list[Any], Any]:
    """The batch size is a leaf only while it is symbolic, as in a graph's result."""
    sites = x.metadata
    leaves, batch_size = [x.features, sites.coords], sites.batch_size
    if _is_real(sites.coords):
        memo(sites.coords)[Metadata] = weakref.ref(sites)
    if isinstance(batch_size, torch.SymInt):
        return [*leaves, batch_size], (None, sites.spatial_shape, sites._stride)
    return leaves, (batch_size, sites.spatial_shape, sites._stride)


def _flatten_with_keys(x: SparseTensor) -> tuple[list[Any], Any]:
    leaves, context = _flatten(x)
    return list(zip(map(pytree.GetAttrKey, _NAMES), leaves, strict=False)), context


def _unflatten(leaves: Any, context: Any) -> SparseTensor:
    """The very same coordinates get their metadata back, rulebooks and all. Others are checked."""
    features, coords, batch_size = [*leaves, context[0]][:3]
    _, shape, stride = context
    if not (isinstance(features, Tensor) and isinstance(coords, Tensor)):
        # torch also fills a tree with shapes, axes or None.
        return SparseTensor._trusted(features, Metadata._trusted(coords, batch_size, shape, stride))
    known = recall(coords, Metadata) if _is_real(coords) else None
    sites = known and known()
    if not sites or (sites.batch_size, sites.spatial_shape, sites._stride) != context:
        sites = object.__new__(Metadata)
        sites._restore(coords, batch_size, shape, stride)
    return SparseTensor(features, sites)


def _is_real(coords: Any) -> bool:
    return isinstance(coords, Tensor) and is_unobserved((coords,))


def _tuples(value: Any) -> Any:
    """Undoes what JSON does to a context."""
    return tuple(map(_tuples, value)) if isinstance(value, (list, tuple)) else value


def _send(sites: Metadata) -> tuple[Any, ...]:
    """To another process, with the rulebooks. As one tensor, since each costs an open file."""
    tensors, family = sites._family()
    joined = torch.cat([tensor.flatten() for tensor in tensors])
    return _receive, (joined, [tuple(tensor.shape) for tensor in tensors], family)


def _receive(joined: Tensor, shapes: list[tuple[int, ...]], family: Family) -> Metadata:
    parts = joined.split([math.prod(shape) for shape in shapes])
    with torch.inference_mode(False):  # Copies, or saving or keeping one would take them all.
        tensors = [part.view(shape).clone() for part, shape in zip(parts, shapes, strict=True)]
    return Metadata._from_family(tensors, family)


pytree.register_pytree_node(
    SparseTensor,
    _flatten,
    _unflatten,
    serialized_type_name="sparseconv.SparseTensor",
    to_dumpable_context=_tuples,
    from_dumpable_context=_tuples,
    flatten_with_keys_fn=_flatten_with_keys,
)
torch.serialization.add_safe_globals([SparseTensor, Metadata])
ForkingPickler.register(Metadata, _send)
