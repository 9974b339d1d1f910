"""`compat.install`, in a process of its own, since it changes what `import` gives."""

import pytest
from cheaper import in_new_process

START = """
import sys, types, warnings
import pytest, sparseconv as sc
from sparseconv.compat import install, minkowski, sparseconvnet, spconv
"""

USUAL = """
assert not {"spconv", "sparseconvnet", "MinkowskiEngine", "cumm"} & set(sys.modules)
with pytest.raises(ValueError, match="fvdb"):
    install("spconv", "fvdb")
assert "spconv" not in sys.modules

sys.modules["sparseconvnet"] = real = types.ModuleType("sparseconvnet")
with pytest.warns(RuntimeWarning, match="the real sparseconvnet is already imported"):
    install()
assert sys.modules.pop("sparseconvnet") is real

warnings.simplefilter("error")
install(), install()
import MinkowskiEngine, sparseconvnet as scn, spconv.pytorch as given
assert (MinkowskiEngine, scn, given) == (minkowski, sparseconvnet, sc.compat.spconv)
assert "torchsparse" not in sys.modules

import spconv as first
from spconv.conv import SparseConvolution, SubMConv3d
assert SubMConv3d is first.SubMConv3d is sc.compat.spconv1.SubMConv3d is not given.SubMConv3d
assert first.pytorch is given and first.SparseConv3d is given.SparseConv3d

import MinkowskiEngineBackend._C as backend
from MinkowskiEngineBackend._C import ConvolutionMode, CoordinateMapKey, PoolingMode, RegionType
from MinkowskiCommon import MinkowskiModuleBase, StrideType, convert_to_int_list
from MinkowskiConvolution import MinkowskiConvolutionBase
from MinkowskiCoordinateManager import CoordinateManager
from MinkowskiKernelGenerator import KernelGenerator
from MinkowskiSparseTensor import SparseTensor
assert backend.is_cuda_available() == MinkowskiEngine.is_cuda_available()
assert (KernelGenerator, SparseTensor) == (minkowski.KernelGenerator, minkowski.SparseTensor)
assert convert_to_int_list(2, 3) == [2, 2, 2]

for module, name in [
    ("spconv", "quantization"),
    ("spconv.pytorch", "hash"),
    ("spconv.utils", "VoxelGeneratorV2"),
    ("sparseconvnet", "Sparsify"),
    ("MinkowskiEngine", "spmm"),
    ("MinkowskiEngine.utils", "summary"),
    ("MinkowskiEngine.modules.senet_block", "SELayer"),
    ("MinkowskiKernelGenerator", "KernelRegion"),
]:
    with pytest.raises(ImportError, match=f"{name} is not supported"):
        exec(f"from {module} import {name}")
    assert not hasattr(sys.modules[module], name)
"""

TORCHSPARSE = """
with pytest.raises(ValueError, match="cannot both"):
    install("torchsparse", "torchsparse1")
install(NAME), install(NAME)
with pytest.raises(ValueError, match="cannot both"):
    install("torchsparse1" if NAME == "torchsparse" else "torchsparse")

import torchsparse, torchsparse.backends, torchsparse.nn as spnn, torchsparse.nn.functional as F
from torchsparse import PointTensor, SparseTensor
from torchsparse.backbones.modules.blocks import SparseResBlock
from torchsparse.nn.functional.devoxelize import calc_ti_weights
from torchsparse.nn.modules.conv import Conv3d
from torchsparse.nn.utils import *
from torchsparse.tensor import SparseTensor as same
from torchsparse.utils import *
from torchsparse.utils.collate import sparse_collate_fn
from torchsparse.utils.quantize import sparse_quantize

assert torchsparse is getattr(sc.compat, NAME) and same is SparseTensor and Conv3d is spnn.Conv3d
assert spnn.functional is F and F.calc_ti_weights is calc_ti_weights and "spconv" not in sys.modules
assert callable(fapply) and make_ntuple([1, 2], 2) == (1, 2)
with pytest.raises(ImportError, match="build_kernel_map is not supported"):
    from torchsparse.nn.functional import build_kernel_map
with pytest.raises(ImportError, match="hash_cuda is not supported.*docs/torchsparse.md"):
    from torchsparse.backend import hash_cuda
if NAME == "torchsparse":
    from torchsparse.utils.to_dense import to_dense
    assert to_dense is torchsparse.utils.to_dense
"""


def run(script):
    in_new_process(START + script)


def test_the_original_names_resolve_only_when_asked_and_never_over_the_real_library():
    run(USUAL)


@pytest.mark.parametrize("name", ["torchsparse", "torchsparse1"])
def test_either_torchsparse_takes_the_name(name):
    run(f"NAME = {name!r}{TORCHSPARSE}")
