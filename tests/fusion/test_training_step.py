"""The autograd node of a fused training step."""

import copy
import gc
import weakref

import pytest
import torch

import sparseconv as sc
from sparseconv import nn


def cloud(channels):
    torch.manual_seed(0)
    sites = torch.randperm(125)[:60]
    coords = torch.stack([sites * 0, sites // 25, sites // 5 % 5, sites % 5], 1).int()
    return sc.SparseTensor(torch.randn(60, channels), coords)


def block(inputs, outputs):
    return nn.SubmanifoldConv3d(inputs, outputs, 3), nn.BatchNorm(outputs), nn.ReLU()


@pytest.mark.parametrize("wrap", [lambda model: model, sc.compile], ids=["container", "compiled"])
def test_a_layer_that_stores_a_tensor_of_the_graph_is_freed(wrap):
    layers = nn.Sequential(*block(4, 8))
    output = wrap(layers)(cloud(4)).features
    assert type(output.grad_fn).__name__ == "FusedStepBackward"
    layers[0].auxiliary_loss = output.square().mean()
    output.sum().backward()
    layer = weakref.ref(layers[0])
    del layers, output
    gc.collect()
    assert layer() is None


def test_the_profiler_sees_a_backward_pass_whose_forward_pass_it_missed():
    loss = nn.Sequential(*block(4, 8), *block(8, 8))(cloud(4)).features.sum()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss.backward()
    names = "gather_multiply", "batch_norm_gradient", "weight_gradient"
    assert {f"sparseconv::{name}" for name in names} <= {each.name for each in profile.events()}


def test_a_second_derivative_is_that_of_the_separate_layers():
    x, fused = cloud(4), nn.Sequential(*block(4, 6), *block(6, 5)).double()
    x, separate = x.with_features(x.features.double()), copy.deepcopy(fused)

    def penalty_gradients(model, output):
        parameters = list(model.parameters())
        grads = torch.autograd.grad(output.features.sin().sum(), parameters, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in grads), parameters)

    output = x
    for layer in separate:
        output = layer(output)
    expected = penalty_gradients(separate, output)
    torch.testing.assert_close(penalty_gradients(fused, fused(x)), expected)
