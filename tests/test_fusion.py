"""Merged and fused layers against the same layers, called one at a time from torch."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same_values_and_gradients, random_coords
from torch.testing import assert_close

import sparseconv as sc
from sparseconv import nn
from sparseconv.backends import locality
from sparseconv.functional.norm import normalize_rows
from sparseconv.nn.fused import FusedConv


def cloud(count=300, channels=4, dtype=torch.float64, side=9):
    features = torch.randn(count, channels, dtype=dtype, requires_grad=True)
    return sc.SparseTensor(features, random_coords(count, [side] * 3, 2))


def disturbed(model):
    """In float64, with norms that are far from doing nothing."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            for name, values in module.state_dict().items():
                if values.is_floating_point():
                    values.uniform_(0.5 if name == "running_var" else -1, 1.5)
    return model.double()


@pytest.mark.parametrize(
    ("adds", "relu"), [(False, False), (False, True), (True, False), (True, True)]
)
@pytest.mark.parametrize(("rows", "channels"), [(2, 1), (37, 3), (3001, 24), (50, 130), (300, 257)])
def test_a_norm_with_its_sum_and_relu(every_kernel, rows, channels, adds, relu):
    shapes = (rows, channels), (channels,), (channels,), (rows, channels)
    x, weight, bias, residual = leaves = [torch.randn(s).double().requires_grad_() for s in shapes]
    ours, theirs = (torch.ones(2, channels).double() for _ in range(2))
    for training in (True, False):
        options = training, 0.3, 1e-3
        actual = normalize_rows(x, *ours, weight, bias, *options, residual if adds else None, relu)
        expected = (
            F.batch_norm(
                x,
                *theirs.clone() if not training else (r.data for r in theirs),
                weight,
                bias,
                *options,
            )
            + residual * adds
        )
        expected = expected.relu() if relu else expected
        assert_same_values_and_gradients(actual, expected, leaves[: 3 + adds])
        assert_close(ours, theirs)
    with torch.no_grad():
        actual = normalize_rows(x, *ours, weight, bias, *options, residual if adds else None, relu)
    assert_close(actual, expected)


def test_a_norm_of_values_far_from_zero_on_any_threads(threads):
    x, results = torch.randn(200_000, 8) + 1e4, []
    for count in (1, 3):
        threads(count)
        results.append(normalize_rows(x, None, None, None, None, True, 0.1, 0.0))
    assert torch.equal(*results)
    expected = F.batch_norm(x.double(), None, None, training=True, eps=1e-30)
    assert_close(results[0].double(), expected, atol=2e-3, rtol=0)  # The mean's own rounding.


def test_a_nan_passes_through_a_merged_relu():
    x = cloud(5, 2)
    x.features.data[0, 0] = torch.nan
    y = nn.Sequential(nn.BatchNorm(2), nn.ReLU()).double()(x).features
    assert y[:, 0].isnan().all() and y[:, 1].isfinite().all()


@pytest.mark.parametrize("checkpoint", [False, True])
def test_merged_training_equals_torchs_norms_to_the_second_derivative(backend, checkpoint):
    sizes = {"stem_channels": 3, "down_channels": [5], "checkpoint": checkpoint}
    ours, theirs = (
        sc.models.UNet(4, 2, norm=n, **sizes) for n in (nn.BatchNorm, torch.nn.BatchNorm1d)
    )
    theirs.double().load_state_dict(disturbed(ours).state_dict())
    x, results = cloud(), []
    for model in (ours, theirs):
        leaves = [x.features, *model.parameters()]
        first = torch.autograd.grad(model(x).features.sin().sum(), leaves)
        again = torch.autograd.grad(model(x).features.sin().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in again), leaves)
        results.append([first, second, model.state_dict()])
    assert_close(*results)


def test_a_block_keeps_three_matrices_besides_its_input_and_frees_them():
    x, block, kept = cloud(), nn.ResidualBlock(4, 4).double(), []
    gc.disable()
    try:
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: kept.append(t.detach()) or t.detach(), lambda t: t
        ):
            block(x)
        assert len({t.data_ptr() for t in kept if t.shape == x.features.shape}) == 1 + 3
        made = []
        block.conv1.register_forward_hook(lambda _, __, y: made.append(weakref.ref(y.features)))
        block(x).features.sum().backward()
        assert made[0]() is None
    finally:
        gc.enable()


def test_an_output_changed_in_place_is_not_made_again():
    x, norm, conv = cloud(), nn.BatchNorm(4).double(), nn.SubmanifoldConv3d(4, 2, 3).double()
    grads = []
    for change in (torch.Tensor.mul_, torch.mul):
        y = norm(x)
        grads.append(
            torch.autograd.grad(
                conv(y.with_features(change(y.features, 3))).features.sum(), conv.weight
            )
        )
    assert_close(*grads)


def test_hooks_on_a_norm_still_see_its_own_output():
    block, seen = nn.ResidualBlock(4, 4).double(), []
    block.norm1.register_forward_hook(lambda _, __, y: seen.append(y.features.min().item()))
    x = cloud()
    block(x), sc.fuse(block)(x.with_features(x.features.detach()))
    assert len(seen) == 2 and max(seen) < 0


def chain():
    shared = nn.SubmanifoldConv3d(6, 6, 3, groups=2)
    return nn.Sequential(
        *(nn.SubmanifoldConv3d(4, 6, 3), torch.nn.BatchNorm1d(6), nn.Dropout(), nn.LeakyReLU(0.2)),
        *(
            shared,
            nn.BatchNorm(6, affine=False),
            torch.nn.ReLU(),
            nn.BatchNorm(6),
            shared,
            nn.GELU(),
        ),
        *(nn.Conv3d(6, 6, 3, 2, 1, groups=6), nn.BatchNorm(6), nn.ReLU()),
        *(nn.Conv3d(6, 12, 2, groups=6), nn.BatchNorm(12)),
        *(nn.ConvTranspose3d(12, 70, 2, 2, groups=2), nn.BatchNorm(70), nn.ReLU()),
        torch.nn.utils.parametrizations.weight_norm(nn.OffsetConv(70, 19, [(0, 0, 1), (1, 0, 0)])),
        nn.BatchNorm(19, track_running_stats=False),
    )


MODELS = {
    "chain": chain,
    "U-Net": lambda: sc.models.UNet(4, 3, stem_channels=5, down_channels=[8, 33]),
    "layer norms": lambda: sc.models.UNet(4, 3, down_channels=[8], norm=torch.nn.LayerNorm),
    "ResNet": lambda: sc.models.ResNet(4, 3, stem_channels=4, channels=[8], blocks=1),
    "one layer": lambda: nn.Conv3d(4, 5, 2, 2, sites="parent"),
}


@pytest.mark.parametrize("count", [0, 300])
@pytest.mark.parametrize("name", MODELS)
def test_a_fused_model_gives_what_the_model_gives_in_eval(every_kernel, name, count):
    model, x = disturbed(MODELS[name]()), cloud(count)
    before, fused = copy.deepcopy(model.state_dict()), sc.fuse(model)
    assert model.training and any(isinstance(module, FusedConv) for module in fused.modules())
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    with torch.no_grad():
        results = [each(x) for each in (model.eval(), fused, sc.fuse(fused))]
    expected, *others = (getattr(y, "features", y) for y in results)
    assert_close(others, [expected] * 2)


def test_minkunet_fuses_whole_and_copies_casts_and_compiles():
    x = cloud(dtype=torch.float32)
    model = sc.models.UNet(4, 3, stem_channels=4, down_channels=[8])
    with torch.inference_mode():
        fused = sc.fuse(model)
    assert not any(isinstance(m, (torch.nn.BatchNorm1d, torch.nn.ReLU)) for m in fused.modules())
    with torch.no_grad():
        expected = model.eval()(x).features
        for twin in (fused, pickle.loads(pickle.dumps(fused))):
            assert_close(twin(x).features, expected)
        function = torch.compile(
            lambda f, c: fused(sc.SparseTensor(f, c)).features, fullgraph=True, backend="aot_eager"
        )
        assert_close(function(x.features, x.coords), expected)
        with torch.autocast("cpu"):
            assert_close(fused(x).features.float(), expected, atol=0.02, rtol=0.02)
        assert_close(fused.double()(x.to(torch.float64)).features.float(), expected)
    with pytest.raises(RuntimeError, match="no gradient"):
        fused(x.to(torch.float64))
    with pytest.raises(RuntimeError, match="cannot be trained"):
        fused.train()


@torch.no_grad()
def test_no_model_computes_with_stale_weights():
    x, layer = cloud(), nn.SubmanifoldConv3d(4, 5, 3, bias=False).double().eval()
    fused, first = sc.fuse(layer), layer(x).features
    assert_close(fused(x).features, first)
    layer.weight.data.mul_(2)
    assert_close([layer(x).features, fused(x).features], [2 * first, first])
    fused.load_state_dict(sc.fuse(layer).state_dict())
    assert_close(fused(x).features, 2 * first)


@pytest.mark.parametrize("stride", [1, 2])
def test_working_in_another_order_changes_no_result(monkeypatch, stride):
    conv = nn.Conv3d(4, 70, 3, stride, 1, sites="parent")
    net = disturbed(nn.Sequential(conv, nn.ResidualBlock(70, 70)))
    x, results, reordered = cloud(3000, side=150), [], locality._reordered
    for size in (1 << 40, 0):
        monkeypatch.setattr(locality, "_CACHED_BYTES", size)
        calls = []
        monkeypatch.setattr(
            locality, "_reordered", lambda t, calls=calls: calls.append(t) or reordered(t)
        )
        y = net.eval()(x).features
        grads = torch.autograd.grad(y.sin().sum(), [x.features, *net.parameters()])
        results.append([y, grads, sc.fuse(net)(x.with_features(x.features.detach())).features])
        assert bool(calls) == (size == 0)
    assert_close(*results)
