"""Building, converting and combining sparse tensors."""

import numpy as np
import pytest
import torch
from oracle import assert_same_values_and_gradients, densify, random_coords

import sparseconv as sc


def line(values, positions, **options):
    coords = torch.tensor([[0, position] for position in positions])
    return sc.SparseTensor(torch.tensor(values, dtype=torch.float32), coords, **options)


@pytest.mark.parametrize(
    ("reduce", "features", "grad"),
    [
        ("mean", [[2, -3], [5, 6]], [[0.5, 0.5], [1, 1], [0.5, 0.5]]),
        ("sum", [[4, -6], [5, 6]], [[1, 1], [1, 1], [1, 1]]),
        ("max", [[3, -3], [5, 6]], [[0, 1], [1, 1], [1, 0]]),  # A tie goes to the first row.
        ("first", [[1, -3], [5, 6]], [[1, 1], [1, 1], [0, 0]]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_duplicates_merge(backend, reduce, features, grad, dtype):
    rows = torch.tensor([[1, -3], [5, 6], [3, -3]], dtype=dtype, requires_grad=True)
    x = sc.SparseTensor(rows, torch.tensor([[0, 7], [0, -2], [0, 7]]), reduce=reduce)
    x.features.sum().backward()
    assert x.coords.tolist() == [[0, 7], [0, -2]]
    assert (x.features.tolist(), rows.grad.tolist(), x.dtype) == (features, grad, dtype)


def test_a_nan_survives_a_maximum(backend):
    x = line([[1, torch.nan], [torch.nan, 2], [3, 4]], [0, 0, 0], reduce="max")
    assert x.features.isnan().all()


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int16, torch.int32, torch.int64, torch.uint32]
)
def test_coordinates_are_a_private_int32_copy(dtype):
    coords = torch.tensor([[0, 1], [2, 2]]).to(dtype)
    x = sc.SparseTensor(torch.ones(2, 1), coords)
    coords.zero_()
    assert (x.coords.tolist(), x.coords.dtype, x.batch_size) == ([[0, 1], [2, 2]], torch.int32, 3)
    assert sc.functional.submanifold_conv(x, torch.ones(1, 1, 3)).features.tolist() == [[1], [1]]


def test_numpy_arrays_are_accepted():
    x = sc.SparseTensor(np.ones((2, 1), np.float32), np.array([[0, 1], [0, 2]])[::-1])
    assert x.coords.tolist() == [[0, 2], [0, 1]]


def test_dense_both_ways():
    coords, features = random_coords(20, (4, 5), 2), torch.randn(20, 3, requires_grad=True)
    dense = sc.SparseTensor(features, coords, batch_size=3, spatial_shape=(4, 6)).to_dense()
    again = sc.SparseTensor.from_dense(dense)
    assert (len(again.coords), again.batch_size, again.spatial_shape) == (20, 3, (4, 6))
    expected = densify(features, coords, (4, 6), 3)
    assert_same_values_and_gradients(again.to_dense(), expected, [features])


def test_dense_with_an_origin():
    x = line([[1], [2]], [-2, 1])
    assert x.to_dense(origin=-3).tolist() == [[[0, 1, 0, 0, 2]]]
    assert x.to_dense(origin=[-2], spatial_shape=[5]).tolist() == [[[1, 0, 0, 2, 0]]]
    for options in ({}, {"origin": -2, "spatial_shape": 3}):
        with pytest.raises(ValueError, match=r"outside.*origin"):
            x.to_dense(**options)


def test_unbind_keeps_order_and_batch_undoes_it():
    coords = random_coords(100, (9, 9), 10)
    coords = coords[coords[:, 0] != 4]
    x = sc.SparseTensor(torch.randn(len(coords), 2), coords, batch_size=11, spatial_shape=9)
    samples = x.unbind()
    assert [sample.batch_size for sample in samples] == [1] * 11
    for index, sample in enumerate(samples):
        own = coords[:, 0] == index
        assert torch.equal(sample.features, x.features[own])
        assert torch.equal(sample.coords, coords[own] * torch.tensor([0, 1, 1]))
    assert torch.equal(sc.batch([sc.batch(samples[:5]), *samples[5:]]).to_dense(), x.to_dense())


def test_the_same_sites_in_another_order_are_aligned(backend):
    x, y = line([[1], [2], [3]], [5, 6, 7]), line([[10], [20], [30]], [7, 5, 6])
    y.features.requires_grad_()
    total = x + y
    assert total.metadata is x.metadata and total.features.tolist() == [[21], [32], [13]]
    assert sc.cat([x, y]).features.tolist() == [[1, 20], [2, 30], [3, 10]]
    total.features.backward(x.features)
    assert y.features.grad.tolist() == [[3], [1], [2]]


@pytest.mark.parametrize("positions", [[5, 8], [5], [5, 6, 7]])
def test_different_sites_do_not_add(backend, positions):
    x, y = line([[1], [2]], [5, 6]), line([[1]] * len(positions), positions)
    for combine in (sc.add, lambda *both: sc.cat(both), lambda *both: sc.nn.CAddTable()(both)):
        with pytest.raises(ValueError, match="different sites"):
            combine(x, y)


def test_union(backend):
    total = sc.add(line([[1], [2]], [5, 6]), line([[10], [20]], [8, 5]), union=True)
    assert (total.coords[:, 1].tolist(), total.features[:, 0].tolist()) == ([5, 6, 8], [21, 2, 10])


def test_unequal_strides_do_not_combine():
    x = line([[1]], [0])
    coarse = sc.nn.Conv1d(1, 1, 2, stride=2)(x)
    for combine in (sc.add, lambda *both: sc.batch(both), lambda *b: sc.add(*b, union=True)):
        with pytest.raises(ValueError, match=r"strides \(1,\) and \(2,\)"):
            combine(x, coarse)


def test_to_keeps_the_metadata_on_one_device():
    x = line([[1]], [0])
    wide = x.to(torch.float64)
    assert wide.metadata is x.metadata and wide.dtype == torch.float64
    assert x.to("meta").coords.is_meta


def test_repr():
    x = sc.SparseTensor(torch.ones(2, 3), torch.tensor([[0, -1, 4], [1, 5, 2]]))
    assert repr(x) == (
        "SparseTensor(channels=3, sites=2, batch_size=2, extent=(-1..5, 2..4), stride=(1, 1), "
        "dtype=torch.float32, device=cpu)"
    )
    assert "sites=2" in repr(x.to("meta"))


def test_thousands_of_rows_can_be_chosen():
    x, rows = sc.SparseTensor.from_dense(torch.rand(1, 2, 60, 60) + 1), torch.randperm(3600)
    assert torch.equal(x[rows].coords, x.coords[rows])


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_through_to_dense_and_a_union_with_as_many_examples_as_sites():
    coords, examples = torch.tensor([[0, 0], [0, 1], [0, 3]]), torch.randn(3, 3, 2)
    x = sc.SparseTensor(torch.ones(1, 2), torch.tensor([[0, 2]]), spatial_shape=4)

    def dense(features):
        return sc.add(x, sc.SparseTensor(features, coords, spatial_shape=4), union=True).to_dense()

    assert torch.equal(torch.vmap(dense)(examples), torch.stack([*map(dense, examples)]))
