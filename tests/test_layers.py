"""Every layer through the same test bodies, each beside a definition on plain tensors.

A definition takes the layer, the input's features and coordinates, and the output's coordinates.
"""

import copy
import itertools
import math
from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same_values_and_gradients, random_coords, site_set
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import sparseconv as sc
from sparseconv import functional, nn

CHANNELS, SAMPLES, SIDE = 4, 10, 6


class Layer(NamedTuple):
    make: Any  # from the number of dimensions
    define: Any
    sites: str = "same"  # or "reach", "parent", "transposed", "some" or "samples"
    bounded: bool = False


class CheckedShapes(TorchDispatchMode):
    """Under a mode, calls go through the dispatcher. Each is compared with its shape function."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.namespace == "sparseconv":
            meta = [a.to("meta") if isinstance(a, torch.Tensor) else a for a in args]
            assert_close(op(*meta), result, check_device=False)
        return result


class Call(nn.SparseModule):
    """A function as a module, with a parameter if it needs one."""

    def __init__(self, function, *shape):
        super().__init__()
        self.function = function
        self.values = torch.nn.Parameter(torch.randn(shape)) if shape else None

    def forward(self, x):
        return self.function(x) if self.values is None else self.function(x, self.values)


def offsets_of(layer):
    if hasattr(layer, "offsets"):
        return torch.tensor(layer.offsets)
    taps = torch.tensor(list(itertools.product(*map(range, layer.kernel_size))))
    return taps * torch.tensor(layer.dilation) - torch.tensor(layer.padding)


def links(layer, fine, coarse):
    """[coarse, taps, fine]: whether the coarse site reads the fine one through the tap."""
    wanted = coarse[:, None, 1:] * torch.tensor(layer.stride) + offsets_of(layer)
    same_sample = coarse[:, None, None, 0] == fine[:, 0]
    return same_sample & (wanted[:, :, None] == fine[:, 1:]).all(-1)


def windows(layer, f, coords, out):
    """[out, C, taps]"""
    return torch.einsum("otn,nc->oct", links(layer, coords, out).to(f.dtype), f)


def convolution(layer, f, coords, out):
    values = windows(layer, f, coords, out).unflatten(1, (layer.groups, -1))
    weight = layer.weight.flatten(2).unflatten(0, (layer.groups, -1))
    return torch.einsum("ngit,goit->ngo", values, weight).flatten(1) + layer.bias


def transposed_convolution(layer, f, coords, out):
    weight = layer.weight.flatten(2).unflatten(0, (layer.groups, -1))
    linked, grouped = links(layer, out, coords).to(f.dtype), f.unflatten(1, (layer.groups, -1))
    return torch.einsum("ntm,ngi,giot->mgo", linked, grouped, weight).flatten(1) + layer.bias


def local(layer, f, coords, out):
    at = tuple(out[:, 1:].long().T)
    products = torch.einsum(
        "nit,noit->no", windows(layer, f, coords, out), layer.weight[at].flatten(3)
    )
    return products + layer.bias.movedim(0, -1)[at]


def average(layer, f, coords, out):
    active = links(layer, coords, out).sum((1, 2)).clamp(min=1)[:, None]
    sizes = math.prod(layer.kernel_size) if layer.count_inactive else active
    return windows(layer, f, coords, out).sum(2) / sizes


def maximum(layer, f, coords, out):
    active = links(layer, coords, out).any(2)[:, None]
    best = windows(layer, f, coords, out).where(active, -torch.inf).max(2).values
    return best.where(active.any(2), 0)


def each_sample(reduce):
    def define(layer, f, coords, out):
        samples = [f[coords[:, 0] == sample] for sample in range(SAMPLES)]
        return torch.stack([reduce(rows) if len(rows) else rows.sum(0) for rows in samples])

    return define


def grouped_norm(layer, f, coords, out):
    result = torch.zeros_like(f)
    for sample in coords[:, 0].unique():
        own = coords[:, 0] == sample
        groups = f[own].unflatten(1, (layer.num_groups, -1))
        variance, mean = torch.var_mean(groups, (0, 2), correction=0, keepdim=True)
        result[own] = ((groups - mean) / (variance + layer.eps).sqrt()).flatten(1)
    return result * layer.weight + layer.bias


def kept(test):
    return lambda layer, f, coords, out: f[test(coords)]


def windowed(name, *arguments, **options):
    return lambda d: getattr(nn, f"{name}{d}d")(*arguments, **options)


def folding(function, d):
    layer = Call(lambda x: function(x, kernel_size=2, dilation=2, padding=1, stride=2))
    layer.kernel_size, layer.dilation, layer.padding, layer.stride = (
        [2] * d,
        [2] * d,
        [1] * d,
        [2] * d,
    )
    return layer


def widened_fold(x, **window):
    taps = 2 ** (x.coords.shape[1] - 1)
    return functional.fold(x.with_features(x.features.repeat(1, taps)), **window)


def fold(layer, f, coords, out):
    linked = links(layer, out, coords).to(f.dtype)
    columns = f.repeat(1, linked.shape[1]).unflatten(1, (f.shape[1], -1))
    return torch.einsum("ntm,nct->mc", linked, columns)


def twin(name, *arguments, **options):
    def define(layer, f, coords, out):
        plain = getattr(torch.nn, name)(*arguments, **options).eval()
        return torch.func.functional_call(plain, dict(layer.named_parameters()), f)

    return Layer(lambda d: getattr(nn, name)(*arguments).eval(), define)


def odd(coords):
    return coords[:, 1] % 2 == 1


def lopsided(d):
    return [(0,) * d, (2,) * d, (-1,) + (0,) * (d - 1)]


C = CHANNELS
PLAIN = "CELU Dropout ELU GELU Hardswish Identity LeakyReLU Mish ReLU ReLU6 SELU Sigmoid SiLU"
PLAIN += " Softplus Tanh"
LAYERS = {
    "depthwise": Layer(windowed("SubmanifoldConv", C, C, 3, groups=C), convolution),
    "depthwise, twice as wide": Layer(
        windowed("Conv", C, 2 * C, 3, 2, 1, groups=C), convolution, "reach"
    ),
    "depthwise, transposed": Layer(
        windowed("ConvTranspose", C, C, 2, 2, groups=C), transposed_convolution, "transposed"
    ),
    "cross": Layer(lambda d: nn.OffsetConv(C, 3, functional.cross_offsets(2, d)), convolution),
    "ball": Layer(
        lambda d: nn.OffsetConv(C, 6, functional.ball_offsets(1.5, d), groups=2), convolution
    ),
    "lopsided": Layer(lambda d: nn.OffsetConv(C, 3, lopsided(d)), convolution),
    "lopsided, strided": Layer(
        lambda d: nn.OffsetConv(C, 3, lopsided(d), stride=2), convolution, "parent"
    ),
    "local": Layer(windowed("LocalConv", C, 3, SIDE, 3, 2, 1), local, "reach", bounded=True),
    "local, submanifold": Layer(
        windowed("SubmanifoldLocalConv", C, 3, SIDE, 3), local, bounded=True
    ),
    "local, even": Layer(windowed("SubmanifoldLocalConv", C, 5, SIDE, 2), local, bounded=True),
    "sum": Layer(windowed("SumPool", 2, 1, 0, 2), lambda *a: windows(*a).sum(2), "reach"),
    "average": Layer(windowed("AvgPool", 3, 2, 1), average, "reach"),
    "average of the active": Layer(windowed("AvgPool", 2, count_inactive=False), average, "reach"),
    "average at parents": Layer(
        windowed("AvgPool", 1, 2, sites="parent", count_inactive=False), average, "parent"
    ),
    "max": Layer(windowed("MaxPool", 3, 2, 1), maximum, "reach"),
    "max at parents": Layer(windowed("MaxPool", 2, 3, 0, 2, sites="parent"), maximum, "parent"),
    "unpool": Layer(
        windowed("Unpool", 3, 2, 1),
        lambda m, f, c, o: links(m, o, c).sum(1).T.to(f.dtype) @ f,
        "transposed",
    ),
    "unfold": Layer(
        lambda d: folding(functional.unfold, d), lambda *a: windows(*a).flatten(1), "reach"
    ),
    "fold": Layer(lambda d: folding(widened_fold, d), fold, "transposed"),
    "global sum": Layer(lambda d: nn.GlobalSumPool(), each_sample(lambda r: r.sum(0)), "samples"),
    "global mean": Layer(lambda d: nn.GlobalAvgPool(), each_sample(lambda r: r.mean(0)), "samples"),
    "global max": Layer(
        lambda d: nn.GlobalMaxPool(), each_sample(lambda r: r.max(0).values), "samples"
    ),
    "broadcast add": Layer(
        lambda d: Call(nn.BroadcastAdd(), SAMPLES, C), lambda m, f, c, o: f + m.values[c[:, 0]]
    ),
    "broadcast multiply": Layer(
        lambda d: Call(nn.BroadcastMultiply(), SAMPLES, C), lambda m, f, c, o: f * m.values[c[:, 0]]
    ),
    "prune": Layer(lambda d: Call(lambda x: nn.Prune()(x, odd(x.coords))), kept(odd), "some"),
    "crop": Layer(
        lambda d: nn.Crop(-1, 3), kept(lambda c: ((c >= -1) & (c < 3))[:, 1:].all(1)), "some"
    ),
    "group norm": Layer(lambda d: nn.GroupNorm(2, C, 0.1), grouped_norm),
    "instance norm": Layer(lambda d: nn.InstanceNorm(C, 0.1, affine=True), grouped_norm),
    "row-wise": Layer(lambda d: nn.RowWise(torch.nn.Linear(C, 2)), lambda m, f, c, o: m.module(f)),
    "LayerNorm": twin("LayerNorm", C),
    "PReLU": twin("PReLU", C),
    "Softmax": twin("Softmax", dim=1),
    "LogSoftmax": twin("LogSoftmax", dim=1),
    **{name: twin(name) for name in PLAIN.split()},
}
SIMPLE = {*PLAIN.split(), "Softmax", "LogSoftmax", "PReLU", "LayerNorm", "row-wise"}
CASES = [(name, d) for name in LAYERS for d in ([2] if name in SIMPLE else [1, 2, 3, 4])]
every_layer = pytest.mark.parametrize("name", LAYERS)


def setup(name, d, count=40, dtype=torch.float64):
    """Interleaved samples, of which 3 and the last are empty, negative sites if allowed."""
    layer = LAYERS[name].make(d).to(dtype)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    coords = random_coords(count, [SIDE if d < 3 else 7 - d] * d, SAMPLES - 1)
    coords = coords[coords[:, 0] != 3]
    if not LAYERS[name].bounded:
        coords[:, 1:] -= 2
    features = torch.randn(len(coords), CHANNELS, dtype=dtype, requires_grad=True)
    return layer, features, coords


def run(layer, features, coords):
    y = layer(sc.SparseTensor(features, coords, batch_size=SAMPLES))
    return (y, None) if isinstance(y, torch.Tensor) else (y.features, y.coords)


def expected_sites(name, layer, coords):
    kind, stride = LAYERS[name].sites, torch.tensor([1, *layer.stride])
    if kind == "parent":
        return (coords // stride).unique(dim=0)
    shifts = F.pad(offsets_of(layer), (1, 0))
    if kind == "transposed":
        return (coords[:, None] * stride + shifts).flatten(0, 1).unique(dim=0)
    scaled = (coords[:, None] - shifts).flatten(0, 1)
    sites = scaled[(scaled % stride == 0).all(1)] // stride
    if LAYERS[name].bounded:
        sites = sites[
            ((sites[:, 1:] >= 0) & (sites[:, 1:] < torch.tensor(layer.output_size))).all(1)
        ]
    return sites.unique(dim=0)


@pytest.mark.parametrize(("name", "d"), CASES)
def test_values_gradients_and_sites(every_kernel, name, d):
    layer, features, coords = setup(name, d, count=40 if d == 1 else 120)
    values, out = run(layer, features, coords)
    if LAYERS[name].sites == "same":
        assert torch.equal(out, coords)
    elif LAYERS[name].sites in ("reach", "parent", "transposed"):
        assert site_set(out) == site_set(expected_sites(name, layer, coords))
    expected = LAYERS[name].define(layer, features, coords, out)
    assert_same_values_and_gradients(values, expected, [features, *layer.parameters()])


@pytest.mark.parametrize(("name", "d"), CASES)
def test_gradcheck(name, d):
    layer, features, coords = setup(name, d)
    parameters = dict(layer.named_parameters())

    def function(features, *values):
        state = dict(zip(parameters, values, strict=True))
        return run(lambda x: torch.func.functional_call(layer, state, x), features, coords)[0]

    leaves = features, *parameters.values()
    assert torch.autograd.gradcheck(function, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


@every_layer
def test_no_sites(backend, name):
    width = run(*setup(name, 2))[0].shape[1]
    layer, features, coords = setup(name, 2, count=0)
    values, _ = run(layer, features, coords)
    assert values.shape == (SAMPLES * (LAYERS[name].sites == "samples"), width) and not values.any()
    for leaf in (features, *layer.parameters()):
        (grad,) = torch.autograd.grad(values.sum(), leaf, retain_graph=True)
        assert torch.equal(grad, torch.zeros_like(leaf))


@every_layer
@pytest.mark.parametrize("count", [1, 60])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_other_types_and_strided_operands(name, count, dtype):
    layer, features, coords = setup(name, 2, count, dtype)
    strided = features.T.contiguous().T, coords.T.contiguous().T
    values, out = run(layer, *strided)
    exact = LAYERS[name].define(copy.deepcopy(layer).double(), features.double(), coords, out)
    tolerance = 16 * torch.finfo(dtype).eps
    assert values.dtype == dtype
    assert_close(values.double(), exact, rtol=tolerance, atol=tolerance)
    upstream = torch.randn(values.shape[1], dtype=dtype).expand_as(values)
    assert_close(
        torch.autograd.grad(values, features, upstream),
        torch.autograd.grad(run(layer, features, coords)[0], features, upstream.contiguous()),
    )


@every_layer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_after_a_convolution(name, dtype):
    layer, features, coords = setup(name, 2, dtype=torch.float32)
    net = nn.Sequential(nn.SubmanifoldConv2d(C, C, 3), layer)
    expected, _ = run(net, features, coords)
    with torch.autocast("cpu", dtype):
        values, _ = run(net, features, coords)
    values.square().sum().backward()
    assert (values - expected).norm() <= 8 * torch.finfo(dtype).eps * expected.norm()
    assert features.grad.isfinite().all()


@pytest.mark.parametrize("name", [name for name in LAYERS if name not in SIMPLE])
def test_the_registered_operators_and_their_shape_functions(name):
    layer, features, coords = setup(name, 2)
    x, leaves = (
        sc.SparseTensor(features, coords, batch_size=SAMPLES),
        [features, *layer.parameters()],
    )

    def function(features):
        y = layer(x.with_features(features))
        return y if isinstance(y, torch.Tensor) else y.features

    expected = function(features)
    with CheckedShapes():
        assert_same_values_and_gradients(function(features), expected, leaves)


@every_layer
def test_outputs_allocated_full_of_nan(name):
    layer, features, coords = setup(name, 2)
    expected, _ = run(layer, features, coords)
    torch.use_deterministic_algorithms(True)
    try:
        values, _ = run(layer, features, coords)
        assert_same_values_and_gradients(values, expected, [features, *layer.parameters()])
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", [name for name in LAYERS if name not in SIMPLE])
def test_many_rows_on_many_threads_match_the_reference(name, threads, monkeypatch):
    threads(3)
    layer, coords = setup(name, 4)[0], random_coords(3000, [SIDE] * 4, SAMPLES)
    features = torch.randn(3000, CHANNELS, dtype=torch.float64, requires_grad=True)
    values, _ = run(layer, features, coords)
    upstream, leaves = torch.randn_like(values), [features, *layer.parameters()]
    native = values, torch.autograd.grad(values, leaves, upstream)
    monkeypatch.setattr(sc.backends, "for_device", lambda device: sc.backends.reference)
    values, _ = run(layer, features, coords)
    assert_close(native, (values, torch.autograd.grad(values, leaves, upstream)))


@pytest.mark.parametrize(
    "name",
    [
        n
        for n, case in LAYERS.items()
        if case.sites in ("reach", "parent", "transposed") and "fold" not in n
    ],
)
def test_a_target_and_the_output_shape(backend, name):
    layer, features, coords = setup(name, 2)
    x = sc.SparseTensor(
        features, coords % SIDE * torch.tensor([0, 1, 1]), spatial_shape=SIDE, reduce="sum"
    )
    shape = layer.output_shape((SIDE, SIDE))
    assert layer(x).spatial_shape == shape
    target = sc.Metadata(random_coords(5, shape))
    y = layer(x, target=target)
    assert y.metadata is target
    assert_close(y.features, LAYERS[name].define(layer, x.features, x.coords, target.coords))
