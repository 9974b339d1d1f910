"""Seeded chains of layers, each step against its plain-torch definition and the whole against
the reference backend. SPARSECONV_SEEDS sets how many run."""

import copy
import inspect
import itertools
import os
import random

import catalogue
import pytest
import torch
from catalogue import CHANNELS, LAYERS, SAMPLES
from torch.testing import assert_close

import sparseconv as sc
from sparseconv import backends, nn

SEEDS = range(int(os.environ.get("SPARSECONV_SEEDS", 30)))
DTYPES = torch.float64, torch.float32, torch.bfloat16, torch.float16
CLOSING = [name for name, layer in LAYERS.items() if not layer.bounded]


def random_sites(rng, d):
    """Scattered, packed or on a lattice, anywhere in the range, with samples interleaved."""
    count, side = rng.choice([0, 1, 2, 17, 40]), rng.choice([2, 4, 9])
    cells = torch.randint(-side, side, (count, d)) * rng.choice([1, 1, 2, 4])
    cells += rng.choice([0, 0, -1000, 2**20])
    coords = torch.cat([torch.randint(rng.choice([1, 3]), (count, 1)), cells], 1).unique(dim=0)
    return coords[torch.randperm(len(coords))].to(rng.choice([torch.int32, torch.int64]))


def strided(rng, values):
    """The same values, perhaps laid out another way."""
    spaced = values.repeat_interleave(2, 0)[::2]
    return rng.choice([values, values.T.contiguous().T, spaced])


def random_layer(rng, d, inputs, outputs):
    """A windowed layer and its definition."""

    def axes(*choices):
        return [rng.choice(choices) for _ in range(d)]

    kernel, stride, padding, dilation = axes(1, 2, 3), axes(1, 2, 3), axes(0, 1), axes(1, 1, 2)
    groups = rng.choice([g for g in (1, 1, 2, inputs) if inputs % g == 0 == outputs % g])
    sites, kind = rng.choice(["reach", "parent"]), rng.randrange(6 if inputs == outputs else 3)

    def make(name, *arguments, **options):
        return getattr(nn, f"{name}{d}d")(*arguments, **options)

    shape, window = (inputs, outputs, kernel), (stride, padding)
    if kind == 0:
        layer = make("SubmanifoldConv", *shape, dilation=dilation, groups=groups)
        return layer, catalogue.convolution
    if kind == 1:
        return make("Conv", *shape, *window, dilation, groups, sites=sites), catalogue.convolution
    if kind == 2:
        layer = make("ConvTranspose", *shape, *window, 0, groups, dilation=dilation)
        return layer, catalogue.transposed_convolution
    if kind == 3:
        return make("MaxPool", kernel, *window, dilation, sites=sites), catalogue.maximum
    if kind == 4:
        options = {"sites": sites, "count_inactive": rng.random() < 0.5}
        return make("AvgPool", kernel, *window, **options), catalogue.average
    return make("Unpool", kernel, *window, dilation), LAYERS["unpool"].define


def assert_near(actual, expected, dtype):
    scale = float(expected.detach().abs().max()) if expected.numel() else 0
    tolerance = 32 * torch.finfo(dtype).eps * max(scale, 1)
    assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance)


def outputs_and_gradients(layer, x, upstream=None, **options):
    x = x.with_features(x.features.detach().requires_grad_())
    y = layer(x, **options)
    values = getattr(y, "features", y)
    upstream = torch.randn_like(values) if upstream is None else upstream
    return (
        y,
        upstream,
        [values, *torch.autograd.grad(values, [x.features, *layer.parameters()], upstream)],
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.filterwarnings("ignore:the target is at a level")
def test_a_random_chain(seed, threads, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed), threads(rng.choice([1, 2]))
    monkeypatch.setattr(backends.cpu, "SIMD", rng.choice(backends.cpu.SIMD_LEVELS))
    d, dtype = rng.randint(1, 4), rng.choice(DTYPES)
    widths = [rng.choice([1, 3, 4, 4, 4, 18, 33]) for _ in range(3)] + [CHANNELS]
    steps = [random_layer(rng, d, *pair) for pair in itertools.pairwise(widths)]
    closing = LAYERS[rng.choice(CLOSING)]
    steps.append((closing.make(d), closing.define))
    coords = random_sites(rng, d)
    features = torch.randn(len(coords), widths[0]).to(dtype)
    x = sc.SparseTensor(features, strided(rng, coords), batch_size=SAMPLES)
    earlier = []

    for layer, define in steps:
        x = sc.functional.prune(x, torch.arange(len(x.coords)) < 60) if len(x.coords) > 60 else x
        x = x.with_features(strided(rng, x.features))
        earlier.append(x)
        has_target = "target" in inspect.signature(layer.forward).parameters and rng.random() < 0.3
        options = {"target": rng.choice(earlier)} if has_target else {}
        y, upstream, results = outputs_and_gradients(layer.to(dtype), x, **options)
        sites = getattr(y, "coords", None)
        if results[0].shape[0] < 1000 and len(x.coords):
            given = x.features.double(), x.coords.long(), sites if sites is None else sites.long()
            assert_near(results[0], define(copy.deepcopy(layer).double(), *given), dtype)

        with monkeypatch.context() as patch:
            patch.setattr(backends, "for_device", lambda device: backends.reference)
            fresh = sc.SparseTensor(x.features.contiguous(), x.coords, batch_size=SAMPLES)
            if has_target:  # The reference would cache a hash grid of its own kind on these sites.
                target = options["target"]
                options["target"] = sc.SparseTensor(
                    target.features, target.coords, batch_size=SAMPLES
                )
            twin, _, expected = outputs_and_gradients(layer, fresh, upstream, **options)
        assert sites is None or torch.equal(sites, twin.coords)
        for pair in zip(results, expected, strict=True):
            assert_near(*pair, dtype)
        x = y
