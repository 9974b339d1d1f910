"""The TorchSparse drop-ins, where no recording reaches: 2.1's convolution, caches and edits.

2.1's convolution needs a GPU, so its rules are written out here site by site, from its source.
"""

import copy
import itertools
import math
import pickle
import runpy
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from oracle import assert_same_values_and_gradients, random_coords
from torch.testing import assert_close

import sparseconv as sc
from sparseconv.compat import torchsparse, torchsparse1

nn, F = torchsparse.nn, torchsparse.nn.functional
both = pytest.mark.parametrize("library", [torchsparse, torchsparse1], ids=["2.1", "1.4"])


def tensor(library=torchsparse, count=150, **options):
    coords = random_coords(count, (9, 8, 7), 2).int()
    feats = torch.randn(count, 3, requires_grad=True)
    return library.SparseTensor(
        feats, coords if library is torchsparse else coords.roll(-1, 1), **options
    )


def taps(sizes):
    if math.prod(sizes) % 2 == 0:
        return list(itertools.product(*map(range, sizes)))
    return [tap[::-1] for tap in itertools.product(*map(range, sizes[::-1]))]


def links(fine, coarse, sizes, stride, starts):
    """[coarse, taps, fine]: whether a coarse site reads a fine one through a tap."""
    wanted = (
        coarse[:, None, 1:] * torch.tensor(stride)
        + torch.tensor(taps(sizes))
        + torch.tensor(starts)
    )
    is_same_sample = coarse[:, None, None, 0] == fine[:, 0]
    return (is_same_sample & (wanted[:, :, None] == fine[:, 1:]).all(3)).float()


def box(low, high):
    ranges = [range(2), *(range(a, b + 1) for a, b in zip(low, high, strict=True))]
    return torch.tensor(list(itertools.product(*ranges)), dtype=torch.int32)


@pytest.mark.parametrize(
    ("sizes", "mode", "starts"),
    [
        ((3, 1, 5), "hashmap_on_the_fly", (-1, 0, -2)),
        ((2, 3, 4), "hashmap_on_the_fly", (0, 0, 0)),
        ((2, 3, 4), "hashmap", (0, -1, -1)),
    ],
)
def test_a_stride_of_one_keeps_the_rows(backend, sizes, mode, starts):
    x, layer = tensor(), nn.Conv3d(3, 2, sizes, bias=True, config={"kmap_mode": mode})
    y, linked = layer(x), links(x.C, x.C, sizes, (1, 1, 1), starts)
    assert y.C is x.C
    expected = torch.einsum("mtn,ni,tio->mo", linked, x.F, layer.kernel) + layer.bias
    assert_same_values_and_gradients(y.F, expected, [x.F, layer.kernel])


@pytest.mark.parametrize("spatial_range", [None, (2, 12, 8, 9)])
@pytest.mark.parametrize(
    ("sizes", "stride", "padding"),
    [
        ((2, 2, 2), (2, 2, 2), (0, 0, 0)),
        ((3, 3, 3), (2, 2, 2), (1, 1, 0)),
        ((1, 1, 1), (2, 2, 2), (0, 0, 0)),
        ((3, 1, 3), (2, 1, 1), (0, 0, 1)),
        ((4, 3, 3), (3, 2, 2), (2, 0, 1)),
    ],
)
def test_a_stride_reaches_sorted_sites_within_bounds_and_comes_back(
    backend, sizes, stride, padding, spatial_range
):
    x = tensor(spatial_range=spatial_range)
    down, up = (
        nn.Conv3d(3, 2, sizes, stride, padding),
        nn.Conv3d(2, 3, sizes, stride, transposed=True),
    )
    ends = x.C[:, 1:].amax(0) if spatial_range is None else torch.tensor(spatial_range[1:]) - 1
    high = (
        (ends + 2 * torch.tensor(padding) - torch.tensor(sizes) + 1) // torch.tensor(stride)
    ).tolist()
    sites = box((0, 0, 0), high)
    linked = links(x.C, sites, sizes, stride, [-each for each in padding])
    sites, linked = (each[linked.any((1, 2))] for each in (sites, linked))

    y = down(x)
    z = up(y)
    assert_close([y.C, z.C], [sites, x.C])
    assert (y.s, z.s, z.spatial_range) == (stride, (1, 1, 1), spatial_range)
    assert y.spatial_range == (spatial_range and (2, *(each + 1 for each in high)))
    coarse = torch.einsum("mtn,ni,tio->mo", linked, x.F, down.kernel)
    assert_close(y.F, coarse)
    expected = torch.einsum("mtn,mi,tio->no", linked, coarse, up.kernel)
    assert_same_values_and_gradients(z.F, expected, [x.F, down.kernel, up.kernel])


@pytest.mark.parametrize(("size", "downsample"), [(2, "spconv"), (3, "minkowski")])
def test_the_hashmap_mode_takes_parents_and_centres_its_window(size, downsample):
    config = F.conv_config.get_default_conv_config().copy()
    config.kmap_mode, config.downsample_mode = "hashmap", downsample
    x, layer = tensor(), nn.Conv3d(3, 2, size, 2)
    F.conv_config.set_global_conv_config(config)
    try:
        y = layer(x)
    finally:
        F.conv_config.clear_global_conv_config()
    assert_close(y.C, (x.C // torch.tensor([1, 2, 2, 2])).unique(dim=0).int())
    linked = links(x.C, y.C, [size] * 3, [2] * 3, [-((size - 1) // 2)] * 3)
    assert_close(y.F, torch.einsum("mtn,ni,tio->mo", linked, x.F, layer.kernel))


@pytest.mark.parametrize("size", [2, 3])
def test_a_generative_layer(size):
    x = tensor(count=40, stride=2, spatial_range=(2, 30, 30, 30))
    layer = nn.Conv3d(3, 2, size, 2, transposed=True, generative=True)
    y, start = layer(x), -((size - 1) // 2)
    scaled = x.C * torch.tensor([1, 2, 2, 2])
    around = scaled[:, None] + torch.nn.functional.pad(
        torch.tensor(taps([size] * 3)) + start, (1, 0)
    )
    assert_close(y.C, around.flatten(0, 1).clamp(0, (30 - size) // 2).unique(dim=0).int())
    linked = links(scaled, y.C, [size] * 3, [1] * 3, [start] * 3)
    assert_close(y.F, torch.einsum("mtn,ni,tio->mo", linked, x.F, layer.kernel))
    assert y.s == (1, 1, 1)


def test_negative_sites_are_dropped_with_a_warning_unless_allowed():
    x = torchsparse.SparseTensor(torch.ones(2, 3), torch.IntTensor([[0, -5, -5, -5], [0, 3, 3, 3]]))
    with pytest.warns(UserWarning, match="set_allow_negative_coordinates"):
        assert nn.Conv3d(3, 1, 2, 2)(x).C.tolist() == [[0, 1, 1, 1]]
    x.C[0, 1:] = -4
    torchsparse.tensor.set_allow_negative_coordinates(True)
    try:
        assert nn.Conv3d(3, 1, 3, 2, 1)(x).C[0].tolist() == [0, -2, -2, -2]
    finally:
        torchsparse.tensor.set_allow_negative_coordinates(False)


def test_dense_and_a_union():
    x, other = tensor(spatial_range=(2, 9, 8, 7)), tensor(count=90, spatial_range=(2, 9, 8, 7))
    expected = torch.zeros(2, 9, 8, 7, 3).index_put(tuple(x.C.T), x.F)
    assert_close(x.dense(), expected)
    total = torchsparse.generative_add(other, x)
    assert_close(total.C, torch.cat([x.C, other.C]).unique(dim=0))
    assert_close(total.dense(), expected + other.dense())


def test_the_hash_table():
    coords, table = tensor().C, torchsparse.backend.GPUHashTable(300)
    table.insert_coords(torch.cat([coords, coords[:5]]).roll(-1, 1))
    rows = table.lookup_coords(
        coords.roll(-1, 1), torch.IntTensor([2] * 3), torch.IntTensor([1] * 3), 8
    )
    linked = links(coords, coords, [2] * 3, [1] * 3, [0] * 3)
    assert_close(rows, (linked @ torch.arange(1.0, 151)).int())
    keys = torch.tensor([-(2**63), 2**63 - 1, 0, -1, 2**44, 2**22])
    assert F.sphashquery(keys.view(2, 3), keys[[4, 1, 1, 0]]).tolist() == [[3, 1, -1], [-1, 0, -1]]


@both
def test_points_and_voxels_have_gradients(library):
    functions, feats = (
        library.nn.functional,
        torch.randn(9, 2, dtype=torch.float64, requires_grad=True),
    )
    index, corners, weights = (
        torch.randint(-1, 4, (9,)),
        torch.randint(-1, 4, (6, 8)),
        torch.rand(6, 8),
    )

    def there_and_back(feats):
        voxels = functions.spvoxelize(feats, index, functions.spcount(index.int(), 4))
        return functions.spdevoxelize(voxels, corners, weights)

    assert torch.autograd.gradcheck(there_and_back, feats)
    with pytest.raises(ValueError, match="only 4 voxels"):
        functions.spdevoxelize(feats[:4], corners + 9, weights)


@both
def test_edited_coordinates_are_seen_and_repeats_share_a_result(library):
    x, layer = tensor(library), library.nn.Conv3d(3, 2, 3)
    layer(x)
    x.C.numpy()[7] = x.C[3]
    kept = torch.arange(150) != 7
    y = layer(x)
    assert_close(y.F[kept], layer(library.SparseTensor(x.F[kept], x.C[kept])).F)
    assert_close(y.F[7], y.F[3])


def test_sites_between_the_multiples_of_a_stride():
    x, layer = tensor(torchsparse1, stride=2), torchsparse1.nn.Conv3d(3, 2, 3)
    coords = x.C.roll(1, 1)
    linked = links(coords, coords, [5] * 3, [1] * 3, [-2] * 3).view(150, 5, 5, 5, 150)[
        :, ::2, ::2, ::2
    ]
    assert_close(
        layer(x).F, torch.einsum("mtn,ni,tio->mo", linked.flatten(1, 3), x.F, layer.kernel)
    )


def test_flattening_an_axis():
    coords = torch.IntTensor([[2, 0, 0, 0], [0, 1, 1, 0], [0, 0, 1, 0], [1, 1, 0, 0]])
    x = torchsparse1.SparseTensor(torch.tensor([[1.0], [2], [4], [8]]), coords)
    y = torchsparse1.nn.ToBEVReduction()(x)
    assert (y.C.tolist(), y.F.tolist()) == (
        [[0, 0, 1, 0], [1, 0, 0, 0], [2, 0, 0, 0]],
        [[3], [8], [1]],
    )
    layer = torchsparse1.nn.ToBEVConvolution(1, 1, 2, stride=2)
    layer.kernel.data = torch.tensor([1.0, 10]).view(2, 1, 1)
    y = layer(x)
    assert (y.C.tolist(), y.F.tolist(), y.s) == ([[0] * 4, [2, 0, 0, 0]], [[104], [1]], (2, 2, 2))


@both
@pytest.mark.parametrize("count", [0, 1, 150])
@pytest.mark.filterwarnings("ignore:a strided layer dropped")  # The cloud is too small for it.
def test_a_backbone_trains_fuses_and_pickles(library, count):
    model, x = (
        library.backbones.SparseResUNet42(in_channels=3, width_multiplier=0.5),
        tensor(library, count),
    )
    with torch.autocast("cpu", torch.bfloat16):
        model(x)[-1].F.float().sum().backward()
    assert x.F.grad.isfinite().all()
    synchronised = torch.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    with torch.no_grad():
        expected = model.eval()(x)[-1].F
        for each in sc.fuse(model), pickle.loads(pickle.dumps(model)), synchronised.eval():
            assert_close(each(pickle.loads(pickle.dumps(x)))[-1].F, expected, rtol=1e-3, atol=1e-4)
        assert (
            sc.fuse(model, precision="int8")(x)[-1].F - expected
        ).norm() <= 0.05 * expected.norm()
    assert "[fused: packed, BatchNorm, ReLU]" in repr(sc.fuse(model).stem[0])


@both
def test_the_benchmark_network_equals_the_native_one(library):
    ours = sc.models.UNet(3, 5, stem_channels=4, down_channels=(4, 8), blocks=2)
    theirs = runpy.run_path(Path(__file__).parents[2] / "benchmarks/drop_in_torchsparse.py")[
        "MinkUNet"
    ](ours, library)
    x = tensor()
    expected = ours(sc.SparseTensor(x.F, x.C)).features
    assert_same_values_and_gradients(theirs(x.F, x.C), expected, [x.F], rtol=1e-3, atol=1e-3)


@both
def test_errors_name_their_causes(library):
    x = tensor(library)
    with pytest.raises(ValueError, match="needs an earlier convolution"):
        library.nn.Conv3d(3, 3, 2, 2, transposed=True)(library.SparseTensor(x.F, x.C, 2))
    with pytest.raises(ValueError, match="four columns"):
        library.nn.Conv3d(3, 3)(library.SparseTensor(x.F, x.C[:, 1:]))
    with pytest.raises(ValueError, match="has 8 taps"):
        library.nn.functional.conv3d(x, torch.ones(8, 3, 3), 3)
    with pytest.warns(UserWarning, match="ignores a convolution's dilation"):
        library.nn.Conv3d(3, 3, dilation=2)


def scatter_mean(rows, index, dim):
    sums = rows.new_zeros(int(index.max()) + 1, rows.shape[1]).index_add(0, index.flatten(), rows)
    return sums / index.flatten().bincount().clamp(min=1)[:, None]


@both
@pytest.mark.parametrize(("file", "name"), [("minkunet", "MinkUNet"), ("spvcnn", "SPVCNN")])
def test_spvnas_models(library, file, name, public_models, data, monkeypatch):
    modules = library.import_names() | {"torch_scatter": SimpleNamespace(scatter_mean=scatter_mean)}
    for key, module in modules.items():
        monkeypatch.setitem(sys.modules, key, module)
    folder = public_models / f"spvnas-{library.__version__[:3]}"
    for key, path in ("core.models.utils", folder / "utils.py"), (file, folder / f"{file}.py"):
        monkeypatch.setitem(sys.modules, key, module := ModuleType(key))
        exec(compile(path.read_text(), path, "exec"), vars(module))
    model = getattr(module, name)(num_classes=19, cr=0.25, pres=0.05, vres=0.05)
    sites = np.load(data / "clouds/indoor.npy").astype(np.int32)
    samples = [
        library.SparseTensor(torch.randn(3000, 4), s - s.min(0))
        for s in (sites[:3000], sites[-3000:])
    ]
    scores = model(library.utils.collate.sparse_collate(samples))
    assert scores.shape == (6000, 19)
    scores.sin().sum().backward()
    assert all(each.grad.isfinite().all() for each in model.stem.parameters())
    x = library.utils.collate.sparse_collate(samples)
    assert_close(sc.fuse(model)(x), model.eval()(x), rtol=1e-3, atol=1e-4)
