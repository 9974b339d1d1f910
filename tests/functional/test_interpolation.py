"""Interpolation from voxels to points, and its adjoint."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same_values_and_gradients, random_coords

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
