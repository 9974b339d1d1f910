"""The bases of the library's modules."""

import abc
import copy

import torch
from torch import Tensor

from ... import checks
from ...checks import PerAxis
from ...rulebook import Rulebook
from ..features import check_features
from .kernels import KernelGenerator, kernel_settings
from .manager import Key, find_sites, layer_rulebook, output_key, output_stride
from .rows import check_rows, check_same_manager
from .tensors import SparseTensor

Target = Tensor | Key | SparseTensor | None


class MinkowskiModuleBase(torch.nn.Module): ...


class MinkowskiNetwork(torch.nn.Module, abc.ABC):
    """A base for networks, which keeps their number of dimensions."""

    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D

    @abc.abstractmethod
    def forward(self, x: SparseTensor) -> object: ...


class Windowed(MinkowskiModuleBase):
    """A convolution or a pooling. A `kernel_generator` overrides the three arguments before it."""

    is_transpose = False

    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        self.dimension = checks.integer("dimension", dimension, 1, checks.MAX_DIMENSIONS)
        if kernel_generator is None:
            kernel_generator = KernelGenerator(kernel_size, stride, dilation, dimension=dimension)
        if kernel_generator.dimension != dimension:
            raise ValueError(f"dimension is {dimension}, but {kernel_generator} has another")
        self.kernel_generator = copy.copy(kernel_generator)  # Layers may be given the same one.

    def extra_repr(self) -> str:
        return kernel_settings(self.kernel_generator)

    def _rules(self, x: SparseTensor, target: Target, is_pool: bool) -> tuple[Key, Rulebook]:
        check_rows(x, SparseTensor)
        manager, own_key = x.coordinate_manager, x.coordinate_key
        window = self.kernel_generator, self.is_transpose
        if self.dimension != manager.D:
            check_dimension(x, self.dimension)
        sites = find_sites(manager, own_key)
        check_features("features", x.features, "its sites", sites.metadata.coords)
        if target is None:
            key = output_key(manager, own_key, *window)
        elif isinstance(target, Key):
            key = target
        elif isinstance(target, SparseTensor):
            check_same_manager(x, target)
            key = target.coordinate_key
        else:
            given = checks.tensor("coordinates", target).to(sites.device)
            key, _ = manager.insert_and_map(given, output_stride(manager, own_key, *window))
        output = sites if key is own_key else find_sites(manager, key)
        return key, layer_rulebook(sites, output, *window, is_pool)


def check_dimension(x: SparseTensor, dimension: int) -> None:
    if dimension != x.dimension:
        raise ValueError(f"this layer has dimension={dimension}, but its input has {x.dimension}")
