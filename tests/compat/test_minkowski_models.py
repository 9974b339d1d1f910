"""The original import names, and public models that use them, unedited."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import sparseconv as sc
import sparseconv.compat.minkowski as ME


@pytest.fixture
def installed(monkeypatch):
    for name, module in ME.import_names().items():
        monkeypatch.setitem(sys.modules, name, module)


@pytest.fixture
def cloud(data):
    """Two samples of a real scan."""
    sites = np.load(data / "clouds/indoor.npy")
    return ME.utils.batched_coordinates([sites[:900], sites[30000:30600]])


@pytest.fixture
def load(monkeypatch):
    def run(name, path):
        module = ModuleType(name)
        monkeypatch.setitem(sys.modules, name, module)
        exec(compile(path.read_text(), path, "exec"), vars(module))  # Text has no coding line.
        return module

    return run


def assert_trains(model, output):
    output.sin().sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())


def test_import_names(installed):
    import MinkowskiEngine.MinkowskiFunctional as MEF
    import MinkowskiEngine.MinkowskiPooling as pooling
    import MinkowskiEngine.utils.quantization as quantization
    import MinkowskiFunctional
    from MinkowskiEngine import MinkowskiConvolution, __version__
    from MinkowskiEngine.MinkowskiNonlinearity import MinkowskiNonlinearityBase
    from MinkowskiEngine.modules.resnet_block import BasicBlock
    from MinkowskiOps import SparseTensor, to_sparse

    assert importlib.util.find_spec("MinkowskiEngine") and __version__ == "0.5.4"
    assert MEF is MinkowskiFunctional and pooling.MinkowskiAvgPooling is ME.MinkowskiAvgPooling
    assert quantization.sparse_quantize is ME.utils.sparse_quantize
    assert isinstance(BasicBlock(1, 1, dimension=1).conv1, MinkowskiConvolution)
    assert issubclass(ME.MinkowskiReLU, MinkowskiNonlinearityBase)
    assert isinstance(to_sparse(torch.ones(1, 1, 1)), SparseTensor)
    with pytest.raises(ImportError, match="spmm"):
        from MinkowskiEngine import spmm  # noqa: F401


def test_the_benchmark_network_equals_the_native_one(load):
    ours = sc.models.UNet(4, 5, stem_channels=4, down_channels=(4, 8), blocks=2)
    benchmark = load("benchmark", Path(__file__).parents[2] / "benchmarks/drop_in_minkowski.py")
    theirs = benchmark.network(SimpleNamespace(unet=ours))
    coords = (torch.rand(2, 12, 12, 12) < 0.2).nonzero().int()
    features = torch.randn(len(coords), 4, requires_grad=True)
    outputs = ours(sc.SparseTensor(features, coords)).features, theirs(features, coords)
    gradients = (torch.autograd.grad(output.sin().sum(), features) for output in outputs)
    assert_close(*outputs, rtol=1e-4, atol=1e-4)
    assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_pointcept_mink_unet(installed, load, public_models, cloud, monkeypatch):
    registry = SimpleNamespace(register_module=lambda: lambda kind: kind)
    monkeypatch.setitem(sys.modules, "pointcept.models.builder", SimpleNamespace(MODELS=registry))
    model = load("mink_unet", public_models / "Pointcept/mink_unet.py").MinkUNet14A(3, 20)
    assert sum(p.numel() for p in model.parameters()) == 8_024_500
    points = torch.cat([cloud, cloud[-100:]])  # Some share a voxel.
    offset = points[:, 0].bincount().cumsum(0)
    scores = model({"grid_coord": points[:, 1:], "feat": torch.randn(1600, 3), "offset": offset})
    assert scores.shape == (1600, 20) and torch.equal(scores[-100:], scores[-200:-100])
    assert_trains(model, scores)


@pytest.mark.parametrize("name", ["ResUNetBN2C", "ResUNetIN2C"])
def test_fcgf_resunet(installed, load, public_models, cloud, name):
    for file in "common", "residual_block", "resunet":
        module = load(f"model.{file}", public_models / f"FCGF/model/{file}.py")
    model = getattr(module, name)(1, 32, normalize_feature=True, conv1_kernel_size=7)
    y = model(ME.SparseTensor(torch.ones(len(cloud), 1), cloud))
    assert_close(y.C, cloud)
    assert_close(y.F.norm(dim=1), torch.ones(len(cloud)))
    assert_trains(model, y.F)
    x = ME.SparseTensor(torch.ones(len(cloud), 1), cloud)
    assert_close(sc.fuse(model)(x).F, model.eval()(x).F, rtol=1e-3, atol=1e-4)
