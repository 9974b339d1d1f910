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
    x, block, made = cloud(), nn.ResidualBlock(4, 4).double(), []
    block.conv1.register_forward_hook(lambda _, __, y: made.append(weakref.ref(y.features)))
    gc.disable()
    try:
        y = block(x).features
        nodes, kept = [y.grad_fn], set()
        for node in nodes:
            nodes += [parent for parent, _ in node.next_functions if parent]
            saved = [t for t in getattr(node, "saved_tensors", ()) if t is not None]
            kept |= {t.data_ptr() for t in saved if t.shape == y.shape}
        assert len(kept) == 1 + 3
        del saved
        y.sum().backward()
        assert made[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("hooked", [False, True])
def test_a_norms_output_changed_through_data_is_what_the_next_layer_learns_from(hooked):
    x, block, seen = cloud(), nn.ResidualBlock(4, 4).double(), []

    def clamp(_, inputs):
        seen.append(inputs[0].features.data.clamp_(max=0.5).clone())

    block.conv2.register_forward_hook(lambda *arguments: seen.append(arguments[-1].features))
    if hooked:
        block.conv2.register_forward_pre_hook(clamp)
        block(x)
    else:
        clamp(None, [y := block.norm1(x)])
        block.conv2(y)
    again = sc.functional.submanifold_conv(x.with_features(seen[0]), block.conv2.weight).features
    assert_close(*(torch.autograd.grad(y.sum(), block.conv2.weight) for y in (seen[1], again)))


def test_a_checkpointed_model_whose_backward_pass_alone_is_profiled():
    model, x = sc.models.UNet(4, 2, down_channels=[4], checkpoint=True).double(), cloud()
    first, second = (model(x).features.square().sum() for _ in range(2))
    with torch.profiler.profile():
        profiled = torch.autograd.grad(first, x.features)
    assert_close(profiled, torch.autograd.grad(second, x.features))


def test_forward_derivatives_through_a_frozen_norm_and_a_join():
    x, norm = cloud(), nn.BatchNorm(4, eps=3).double().eval().requires_grad_(False)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x.features.detach(), torch.ones(300, 4).double())
        y = norm(x.with_features(dual))
        tangent = torch.autograd.forward_ad.unpack_dual(sc.cat([y, y]).features).tangent
    assert_close(tangent, torch.full((300, 8), 0.5).double())


@torch.no_grad()
def test_a_fused_sequential_can_be_sliced_and_a_layer_keeps_its_settings():
    x, model = cloud(), disturbed(nn.Sequential(nn.Conv3d(4, 4, 3, 2), nn.BatchNorm(4), nn.ReLU()))
    fused = sc.fuse(model.eval())
    for count in (1, 2, 3):
        assert_close(fused[:count](x).features, model[:count](x).features)
    assert (fused[0].stride, fused[0].output_shape(9)) == ((2, 2, 2), (4, 4, 4))


def leaky_unet():
    model = sc.models.UNet(4, 3, stem_channels=5, down_channels=[8])
    for module in list(model.modules()):
        for name, child in list(module.named_children()):
            if isinstance(child, nn.ReLU):
                setattr(module, name, nn.LeakyReLU(0.3))
    return model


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
    "leaky U-Net": leaky_unet,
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


def test_minkunet_fuses_whole_and_copies_casts_and_compiles(monkeypatch):
    x = cloud(dtype=torch.float32)
    model = sc.models.UNet(4, 3, stem_channels=4, down_channels=[8])
    with torch.inference_mode():
        fused = sc.fuse(model)
    with torch.no_grad():
        expected = model.eval()(x).features
        monkeypatch.setattr(nn.BatchNorm, "_on_rows", None)  # No norm is left to call.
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
        fused.train()(x)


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
