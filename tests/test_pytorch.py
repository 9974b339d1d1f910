"""Living in PyTorch: compiling, exporting, higher derivatives and copying."""

import copy
import pickle

import pytest
import torch
from oracle import random_coords
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import sparseconv as sc


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = sc.nn.Sequential(
            sc.nn.SubmanifoldConv2d(2, 3, 3, bias=False),
            sc.nn.BatchNorm(3),
            torch.nn.Tanh(),
            sc.nn.Conv2d(3, 2, 3, stride=2, padding=1),
        )
        self.up = sc.nn.ConvTranspose2d(2, 2, 3, stride=2, padding=1)

    def forward(self, features, coords):
        x = sc.SparseTensor(features, coords)
        return self.up(self.layers(x), target=x).features


def inputs(count, dtype=torch.float32):
    return torch.randn(count, 2, dtype=dtype, requires_grad=True), random_coords(count, (9, 9), 2)


def step(net, features, coords):
    y = net(features, coords)
    gradients = torch.autograd.grad(y.square().sum(), [features, *net.parameters()])
    return y, gradients, list(net.buffers())


def test_one_compiled_graph_serves_every_size():
    net = Net()
    compiled = torch.compile(copy.deepcopy(net), fullgraph=True, dynamic=True)
    for count in (30, 55, 100):
        features, coords = inputs(count)
        with torch.compiler.set_stance("default" if count == 30 else "fail_on_recompile"):
            assert_close(step(compiled, features, coords), step(net, features, coords))
    coords[1] = coords[0]
    with pytest.raises(ValueError, match="duplicate"):
        compiled(features, coords)


@pytest.mark.parametrize("training", [False, True])
def test_a_graph_exported_on_one_cloud_runs_on_another(training):
    net, rows = Net().train(training), {0: torch.export.Dim("rows")}
    program = torch.export.export(copy.deepcopy(net), inputs(30), dynamic_shapes=(rows, rows))
    features, coords = inputs(70)
    assert_close(step(program.module(), features, coords)[:2], step(net, features, coords)[:2])


def test_a_tracer_on_real_tensors_sees_the_operators():
    weight = torch.randn(2, 2, 3, 3)

    def function(features, coords):
        x = sc.SparseTensor(features, coords, batch_size=2)
        return sc.functional.submanifold_conv(x, weight).features

    traced, other = make_fx(function)(*inputs(30)), inputs(30)
    assert_close(traced(*other), function(*other))


def test_second_derivatives(backend):
    net, (features, coords) = Net().double(), inputs(20, torch.float64)
    names, values = zip(*net.named_parameters(), strict=True)

    def function(features, *values):
        state = dict(zip(names, values, strict=True))
        return torch.func.functional_call(net, state, (features, coords))

    assert torch.autograd.gradcheck(function, (features, *values), fast_mode=True)
    assert torch.autograd.gradgradcheck(function, (features, *values), fast_mode=True)


def test_torch_func_grad():
    net, (features, coords) = Net(), inputs(30)
    net.layers[1] = sc.nn.BatchNorm(3, track_running_stats=False)
    gradient = torch.func.grad(lambda f: net(f, coords).square().sum())(features)
    assert_close(gradient, step(net, features, coords)[1][0])


def test_training_on_rulebooks_built_in_inference_mode():
    layers, (features, coords) = Net().layers.eval(), inputs(30)
    x = sc.SparseTensor(features, coords)
    with torch.inference_mode():
        layers(x)
    outputs = [layers(y).features.sum() for y in (x, sc.SparseTensor(features, coords))]
    assert_close(*(torch.autograd.grad(y, features) for y in outputs))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_of_used_models_and_tensors(duplicate):
    layers, x = Net().layers, sc.SparseTensor(*inputs(30), batch_size=3, spatial_shape=9)
    expected, y = layers(x), duplicate(layers)(duplicate(x))
    assert_close(y.to_dense(), expected.to_dense())
    assert duplicate(y.metadata).stride == (2, 2)
