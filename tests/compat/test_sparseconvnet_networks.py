"""Whole networks on the SparseConvNet drop-in."""

import copy
import gc
import importlib
import importlib.util
import json
import pickle
import runpy
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import sparseconv as sc
import sparseconv.compat.sparseconvnet as scn

RECORDED = Path(__file__).parent / "recorded"
CASES = json.loads((RECORDED / "sparseconvnet.json").read_text())
close = torch.testing.assert_close


def recorded(case):
    with np.load(RECORDED / "sparseconvnet.npz") as arrays:
        return {key: torch.from_numpy(value) for key, value in under(case, arrays).items()}


def under(folder, arrays):
    prefix = folder + "/"
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


def build(case):
    def make(spec):
        return getattr(scn, spec["layer"])(*spec["args"], **spec["kwargs"])

    return make(CASES[case]["input"]), torch.nn.Sequential(*map(make, CASES[case]["layers"]))


def check_against_recording(case, edit_state=lambda state: state):
    real, (first, network) = recorded(case), build(case)
    network.load_state_dict(edit_state(under("state", real)))
    features = real["features"].requires_grad_()
    y = network(first([real["coords"], features, 2]))
    y.features.sin().sum().backward()

    locations = y.get_spatial_locations()
    order = np.lexsort(locations.numpy().T[::-1])
    close(locations[order], real["out_coords"])
    ours = {"out_features": y.features[order], "grad_features": features.grad}
    ours |= {f"grad/{key}": value.grad for key, value in network.named_parameters()}
    ours |= {f"after/{key}": value for key, value in network.named_buffers()}
    assert set(ours) == {key for key in real if key.startswith(("out_f", "grad", "after"))}
    for key, value in ours.items():
        assert value.shape == real[key].shape, key
        assert (value - real[key]).abs().max() <= 2e-5 * real[key].abs().max(), key


@pytest.mark.parametrize("case", CASES)
def test_recorded_case(case, backend):
    check_against_recording(case)


def test_checkpoint_from_before_groups_and_snake_case():
    def aged(state):
        return {
            key.replace("_mean", "Mean").replace("_var", "Var"): v[:, 0] if v.ndim == 4 else v
            for key, v in state.items()
        }

    check_against_recording("unet_residual", aged)


def points(count=200, size=16):
    coords = torch.cat([torch.randint(size, (count, 3)), torch.randint(2, (count, 1))], 1)
    return [coords, torch.randn(count, 4)]


def small_unet(container=scn.Sequential):
    body = container(scn.UNet(3, 1, [4, 6, 8], True, leakiness=0.1), scn.BatchNormReLU(4))
    return scn.Sequential(scn.InputLayer(3, 16, mode=4), body, scn.OutputLayer(3))


def outline(module):
    """Nested lists of each layer's initials and output width."""
    if isinstance(module, torch.nn.Sequential):
        return [outline(child) for child in module]
    initials = "".join(filter(str.isupper, type(module).__name__))
    return f"{initials}{getattr(module, 'nOut', getattr(module, 'nPlanes', ''))}"


def test_vgg_nesting_and_size():
    vgg = scn.SparseVggNet(2, 1, [["C", 8], "MP", "C3/2", ["C3/2", 6], ["C", 4, 3, 2]])
    between = ["BNRLU2", "SC2", "BNRLU2"]
    deep = ["C2", *between, "C2", *between, "D2", *between, "D2"]
    plus = ["SC4", ["C3", "BNRLU3", "SC3", "BNRLU3", "D3"], deep]
    plain = ["SC8", "BNRLU8", "MP", "C8", "BNRLU8", "C6", "BNRLU6"]
    assert outline(vgg) == [*plain, plus, "JT", "BNRLU9"]
    size = vgg.input_spatial_size(torch.tensor([7, 11]))
    assert size.tolist() == [63, 95]
    x = scn.InputLayer(2, size)([torch.randint(63, (50, 2)), torch.ones(50, 1)])
    assert vgg.add(scn.SparseToDense(2, 9))(x).shape == (1, 9, 7, 11)
    with pytest.raises(ValueError, match="AP"):
        scn.SparseVggNet(2, 1, ["AP"])


def test_resnet_nesting_and_size():
    resnet = scn.SparseResNet(3, 4, [["b", 6, 2, 1], ["basic", 8, 1, 2]])
    body = ["SC6", "BNRLU6", "SC6"]
    first = ["BNRLU4", [body, "NIN6"], "AT", [["BNRLU6", *body], "I"], "AT"]
    assert outline(resnet) == [*first, "BNRLU6", [["C8", "BNRLU8", "SC8"], "C8"], "AT", "BNRLU8"]
    size = resnet.input_spatial_size(torch.tensor([8, 8, 8]))
    assert resnet(scn.InputLayer(3, size)(points())).spatial_size.tolist() == [8, 8, 8]


def test_unet_takes_another_input_width():
    unit = ["BNLRLU4", "SC4"]
    unet = scn.UNet(3, 2, [4], n_input_planes=3)
    assert outline(unet) == [["BNLRLU3", "SC4"], unit]


@pytest.mark.parametrize("training", [True, False])
def test_minkunet_equals_the_native_one(training):
    network = runpy.run_path(Path(__file__).parents[2] / "benchmarks/drop_in_sparseconvnet.py")
    native = sc.models.UNet(4, 5, stem_channels=4, down_channels=(4, 8), blocks=2)
    drop_in = network["network"](native).double().train(training)
    native.double().train(training)
    coords = points()[0].unique(dim=0).roll(1, 1).int()
    features = torch.randn(len(coords), 4, dtype=torch.float64, requires_grad=True)
    results = drop_in(features, coords), native(sc.SparseTensor(features, coords)).features
    close(*results)
    close(*(torch.autograd.grad(y.sin().sum(), features) for y in results))


@pytest.mark.parametrize("width", [4, 1])
@pytest.mark.parametrize("order", [1, -1])
def test_residual_block_equals_its_layers_in_turn(order, width):
    body = scn.Sequential(scn.SubmanifoldConvolution(3, 4, 4, 3, True), scn.BatchNormalization(4))
    table = scn.ConcatTable(*[body, scn.NetworkInNetwork(4, width, False)][::order])
    block = scn.Sequential(table, scn.AddTable(), scn.ReLU())
    twin, x = torch.nn.Sequential(*copy.deepcopy(block)), scn.InputLayer(3, 16)(points())
    close(block(x).features, twin(x).features)
    close(block.state_dict(), twin.state_dict())
    calls = []
    body[1].register_forward_hook(lambda *_: calls.append("norm"))
    block(x)
    assert calls == ["norm"]


def test_checkpointing_changes_nothing():
    plain, saving, batch = small_unet(), small_unet(scn.CheckpointedSequential), points()
    saving.load_state_dict(plain.state_dict())
    for network in plain, saving:
        network(batch).sin().sum().backward()
    close(saving.state_dict(), plain.state_dict())
    close(*([p.grad for p in network.parameters()] for network in (saving, plain)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_models_and_tensors_can_be_copied(duplicate):
    network = small_unet().eval()
    x = network[0](points())
    expected = network[1:](x)
    close(duplicate(network)[1:](duplicate(x)), expected)


def test_autocast_and_inference_mode():
    network, batch = small_unet().eval(), points()
    expected = network(batch)
    with torch.inference_mode():
        close(network(batch), expected)
    with torch.autocast("cpu", torch.bfloat16):
        y = network(batch)
    close(y.float(), expected, atol=0.1, rtol=0.05)
    y.sum().backward()
    assert all(p.grad.dtype == torch.float32 for p in network.parameters())


def test_no_sites():
    network = small_unet()
    before = copy.deepcopy(network.state_dict())
    y = network(points(0))
    y.sum().backward()
    assert y.shape == (0, 4)
    close(network.state_dict(), before)


def test_memory_is_freed_without_the_cycle_collector():
    network = small_unet()
    gc.disable()
    try:
        x = network[0](points())
        network[1:](x).sum().backward()
        held = [x.metadata, *x.metadata._levels.values(), network, *network.parameters()]
        references = [weakref.ref(each) for each in held]
        del x, held, network
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


@pytest.fixture
def installed(monkeypatch):
    monkeypatch.setattr(sc.compat, "_installed", {})
    sc.compat.install("sparseconvnet")
    yield
    for name in scn.import_names():
        del sys.modules[name]


def test_import_names(installed):
    import sparseconvnet.ioLayers
    from sparseconvnet.convolution import Convolution
    from sparseconvnet.sparseConvNetTensor import SparseConvNetTensor

    assert sparseconvnet is scn and sparseconvnet.ioLayers.InputLayer is scn.InputLayer
    assert (Convolution, SparseConvNetTensor) == (scn.Convolution, scn.SparseConvNetTensor)
    assert importlib.util.find_spec("sparseconvnet") and scn.SCN.is_cuda_build()
    assert not hasattr(scn, "Sparsify")
    with pytest.raises(AttributeError, match="ShapeContext is not supported"):
        _ = scn.ShapeContext


@pytest.mark.parametrize("residual", [False, True])
def test_xmuda_on_a_real_sweep(data, public_models, installed, residual):
    path = public_models / "xmuda/scn_unet.py"
    model = runpy.run_path(path)["UNetSCN"](1, m=4, residual_blocks=residual).double()
    cloud = torch.from_numpy(np.load(data / "clouds/sweep.npy")[:4000]).long() // 2
    coords = scn.batch_location_tensors([cloud[::2], cloud[1::2]])
    features = torch.rand(len(coords), 1, dtype=torch.float64, requires_grad=True)
    y = model([coords, features])
    y.sin().sum().backward()

    sites, inverse = coords.unique(dim=0, return_inverse=True)
    assert y.shape == (len(coords), 4) and len(sites) < len(coords)
    close(y, y.new_zeros(len(sites), 4).index_put((inverse,), y)[inverse])  # Equal within a voxel.
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())
    with torch.no_grad():
        step = 1e-9 * torch.randn_like(features)
        above, below = (model([coords, features + s]).sin().sum() for s in (step, -step))
    close((above - below) / 2, (features.grad * step).sum(), rtol=1e-3, atol=0)
