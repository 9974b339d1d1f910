"""Between points, voxels, batches and other libraries' arrays."""

import collections
import functools

import numpy as np
import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
from oracle import assert_same_values_and_gradients, random_coords
from torch.testing import assert_close

import sparseconv as sc
from sparseconv import functional


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("d", [1, 2, 3, 4])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("count", [0, 2500])
def test_interpolation_and_its_adjoint_by_hat_functions(every_kernel, threads, d, normalize, count):
    threads(3)
    coords = random_coords(3**d, [4] * d, 2) - F.pad(torch.full((d,), 2), (1, 0))
    x, points, values = (
        sc.SparseTensor(leaf(3**d, 19), coords, batch_size=2),
        leaf(count, d),
        leaf(count, 19),
    )
    options = {"batch": torch.randint(2, (count,)), "origin": 0.1, "normalize": normalize}

    def shares():
        hats = (1 - ((points[:, None] - 0.1) / 0.7 - 0.5 - coords[:, 1:]).abs()).clamp(min=0)
        result = hats.prod(2) * (options["batch"][:, None] == coords[:, 0])
        return result / result.sum(1, keepdim=True).clamp(min=1e-30) if normalize else result

    y = functional.interpolate(x, points, 0.7, **options)
    assert_same_values_and_gradients(y, shares() @ x.features, [x.features, points])
    z = functional.splat(values, points, 0.7, target=x, **options)
    assert_same_values_and_gradients(z.features, shares().T @ values, [values, points])


def test_interpolation_passes_gradcheck():
    sites = sc.Metadata(random_coords(9, (4, 4)))

    def there_and_back(features, points):
        values = functional.interpolate(sc.SparseTensor(features, sites), points.abs(), 0.5)
        return functional.splat(values, points.abs(), 0.5, target=sites).features

    assert torch.autograd.gradcheck(there_and_back, (leaf(9, 2), leaf(7, 2)))
    assert torch.autograd.gradgradcheck(there_and_back, (leaf(9, 2), leaf(7, 2)))


def test_interpolation_follows_the_stride():
    x = sc.SparseTensor(torch.tensor([[0.0], [8.0]]), torch.tensor([[0, 0], [0, 2]]))
    points = torch.tensor([[0.5], [0.75], [1.5]])  # The coarse centres are at 0.5 and 1.5.
    assert functional.interpolate(functional.sum_pool(x, 2), points, 0.5).tolist() == [
        [0],
        [2],
        [8],
    ]


def test_interpolation_after_centred_windows():
    x = sc.SparseTensor(torch.arange(32.0)[:, None] + 0.5, F.pad(torch.arange(32)[:, None], (1, 0)))
    y = functional.avg_pool(functional.avg_pool(x, 3, 2, 1), 3, 2, 1)
    assert functional.interpolate(y, torch.tensor([[16.0]]), 1, origin=-(4 - 1) / 2).item() == 16


def test_a_stray_point_is_dropped_by_the_bounds():
    points = torch.tensor([[1e12], [0.5], [-torch.inf]])
    x, *_ = functional.voxelize_capped(
        points, points, 1, max_points=1, max_voxels=9, spatial_shape=4
    )
    assert x.features.tolist() == [[0.5]]


def test_bounds_do_not_hide_coarse_points():
    points, caps = torch.tensor([[6.6e6]]), {"max_points": 1, "max_voxels": 1}
    with pytest.warns(UserWarning, match="float32 points as large"):
        functional.voxelize_capped(points, points, 0.05, origin=6.6e6, spatial_shape=4, **caps)


def test_collate_keeps_float64_and_lists_text():
    origins, names = sc.collate([(6600000.37, np.array(["car"]))] * 2)
    assert (origins.tolist(), len(names)) == ([6600000.37] * 2, 2)
    with pytest.raises(ValueError, match=r"\['a'\] and another \['b'\]"):
        sc.collate([{"a": 1}, {"b": 1}])


def test_lookup(backend):
    x = sc.SparseTensor(torch.ones(2, 1), torch.tensor([[1, -4], [0, 7]]))
    assert functional.lookup(x, torch.tensor([[0, 7], [0, -4], [5, 7], [1, -4]])).tolist() == [
        1,
        -1,
        -1,
        0,
    ]


def test_offset_shapes():
    assert functional.cross_offsets(1, 2) == [(-1, 0), (0, -1), (0, 0), (0, 1), (1, 0)]
    assert [len(functional.ball_offsets(r)) for r in (0, 1, 2**0.5, 3**0.5, 2)] == [
        1,
        7,
        19,
        27,
        33,
    ]


def test_majority_labels(backend):
    labels = torch.tensor([7, 2, 7, 5, 3, 255, 255, 4, 255], dtype=torch.uint8)
    voxels = torch.tensor([0, 0, 0, 1, 1, 2, 2, 2, 3])
    assert functional.majority_labels(labels, voxels).tolist() == [7, 3, 255, 255]
    assert functional.majority_labels(labels, voxels, ignore_index=255).tolist() == [7, 3, 4, 255]


@pytest.mark.parametrize("count", [0, 400])
def test_caps_by_a_loop(backend, count):
    points, batch, features = 3 * torch.randn(count, 2), torch.randint(3, (count,)), leaf(count, 2)
    voxels = {}
    for sample, cell, row in zip(
        batch.tolist(), points.floor().long().tolist(), features, strict=True
    ):
        key = (sample, *cell)
        if (
            min(cell) >= 0
            and max(cell) < 4
            and (key in voxels or sum(k[0] == sample for k in voxels) < 6)
        ):
            voxels[key] = [*voxels.get(key, []), row][:2]
    x, grouped, counts = functional.voxelize_capped(
        points, features, 1, max_points=2, max_voxels=6, batch=batch, spatial_shape=4
    )
    assert (list(map(tuple, x.coords.tolist())), x.spatial_shape) == (list(voxels), (4, 4))
    for index, rows in enumerate(map(torch.stack, voxels.values())):
        assert counts[index] == len(rows)
        assert_close(x.features[index], rows.mean(0))
        assert_close(grouped[index], F.pad(rows, (0, 0, 0, 2 - len(rows))))


Sample = collections.namedtuple("Sample", "x voxel extras")


def sample(index):
    points = torch.rand(5000 * index, 3, generator=torch.Generator().manual_seed(index))
    return Sample(
        *sc.voxelize(points, points, 0.1), {"label": index, "name": "a", "z": points[:, 2].numpy()}
    )


class Samples:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return sample(index)


@pytest.mark.parametrize("workers", [0, 2])
def test_collate(workers):
    collate = functools.partial(sc.collate, row_indices=[1])
    (batch,) = torch.utils.data.DataLoader(Samples(), 3, collate_fn=collate, num_workers=workers)
    samples = [sample(index) for index in range(3)]
    assert (batch.x.batch_size, batch.extras["label"].tolist(), batch.extras["name"]) == (
        3,
        [0, 1, 2],
        ["a"] * 3,
    )
    assert_close(batch.x.features[batch.voxel], torch.cat([s.x.features[s.voxel] for s in samples]))
    assert_close(batch.extras["z"].numpy(), np.concatenate([s.extras["z"] for s in samples]))


def test_sparse_coo_both_ways():
    x = sc.SparseTensor(leaf(9, 2), random_coords(9, (3, 4), 2), batch_size=3, spatial_shape=(3, 5))
    coo = functional.to_sparse_coo(x)
    assert_close(coo.to_dense().movedim(-1, 1), x.to_dense())
    again = functional.from_sparse_coo(coo)
    assert_same_values_and_gradients(again.to_dense(), x.to_dense(), [x.features])
    assert functional.from_sparse_coo(torch.eye(2).to_sparse()).to_dense().tolist() == [
        [[1, 0]],
        [[0, 1]],
    ]


def test_scipy_both_ways():
    matrix = scipy.sparse.coo_array(([1.0, 2.0, 4.0], ([0, 1, 0], [2, 0, 2])), shape=(3, 4))
    for source in (matrix, matrix.tocsr()):
        x = functional.from_scipy(source)
        assert (
            x.to_dense()[0, 0].tolist()
            == functional.to_scipy(x).toarray().tolist()
            == matrix.toarray().tolist()
        )
    with pytest.raises(ValueError, match="none is negative"):
        functional.to_scipy(sc.SparseTensor(torch.ones(1, 1), torch.tensor([[0, -1, 0]])))


def test_collate_takes_a_dataset_and_an_array_of_keys():
    sample = sc.voxelize(torch.tensor([[0.0], [5.0]]), torch.ones(2, 1), 1.0)
    dataset = torch.utils.data.Subset([sample, sample], [0, 1])
    x, rows = sc.collate(dataset, row_indices=torch.tensor([1]).numpy())
    assert x.batch_size == 2 and rows.tolist() == [0, 1, 2, 3]
