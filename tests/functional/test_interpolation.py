"""Interpolation from voxels to points, and its adjoint."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same_values_and_gradients, random_coords
from torch.testing import assert_close
from torch.utils._pytree import tree_map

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


def ramp():
    """Each site's features are the position of its centre."""
    centres = torch.cartesian_prod(torch.arange(64.0), torch.arange(64.0)).double() * 0.5 + 3.25
    return sc.voxelize(centres, centres, 0.5, origin=3)[0]


def mean_of_offsets(x):
    weight = torch.eye(2).double()[:, :, None].expand(-1, -1, 2) / 2
    return functional.offset_conv(x, weight, [(0, -1), (1, 3)], stride=2)


def linear_upsampling(kernel, padding):
    line = torch.tensor(kernel).double()
    weight = torch.eye(2)[:, :, None, None] * line[:, None] * line
    return lambda x: functional.conv_transpose(x, weight, stride=2, padding=padding)


# Each averages its window evenly about the middle, and so keeps a ramp exact away from its borders.
AVERAGES = [
    lambda x: functional.avg_pool(x, 2),
    lambda x: functional.avg_pool(x, 3, 2, 1),
    lambda x: functional.avg_pool(x, 3, 2, 1, sites="parent"),
    lambda x: functional.avg_pool(x, (3, 2), 1),
    lambda x: functional.avg_pool(x, 1, (2, 3)),
    lambda x: functional.sum_pool(x, 2, 2, 0, 3) / 4,
    mean_of_offsets,
    linear_upsampling([0.5, 1, 0.5], 0),
    linear_upsampling([0.25, 0.75, 0.75, 0.25], 1),
]
POINTS = torch.tensor([[19.0, 19.0], [18.3, 20.1]]).double()


def assert_gives_positions(x):
    assert_close(functional.interpolate(x, POINTS, 0.5, origin=3), POINTS)


@pytest.mark.parametrize("first", AVERAGES)
def test_a_tensor_knows_its_centres_after_any_windows(first):
    x = first(ramp())
    for second in AVERAGES:
        y = second(x)
        assert_gives_positions(y)
        shares = functional.splat(torch.ones(1, 1).double(), POINTS[1:], 0.5, target=y, origin=3)
        assert_close((y * shares).features.sum(0), POINTS[1])


def test_the_centres_travel_with_the_tensor(tmp_path):
    x = functional.avg_pool(functional.avg_pool(ramp(), 3, 2, 1), 3, 2, 1)
    assert x.offset == (-1.5, -1.5) and "offset=(-3/2, -3/2)" in repr(x)
    torch.save([x, x.stride], tmp_path / "x.pt")
    loaded, stride = torch.load(tmp_path / "x.pt", weights_only=True)
    for y in (
        loaded,
        x[1:],
        sc.batch([x]).unbind()[0],
        sc.add(x[:9], x[9:], union=True),
        tree_map(torch.clone, x),
        sc.SparseTensor(x.features, x.coords, stride=stride),
        sc.SparseTensor(x.features, x.coords, stride=x.stride, reduce="mean"),
        sc.SparseTensor(x.features, x.coords, stride=4, offset=x.offset),
    ):
        assert_gives_positions(y)
    with pytest.raises(ValueError, match="offsets"):
        sc.batch([x, functional.avg_pool(ramp(), 4)])


def test_a_compiled_graph_knows_the_centres():
    def rebuilt(features, coords):
        x = functional.avg_pool(sc.SparseTensor(features, coords), 3, 2, 1)
        return sc.SparseTensor(x.features, x.coords, stride=x.stride)

    x = ramp()
    assert_gives_positions(
        torch.compile(rebuilt, fullgraph=True, backend="eager")(x.features, x.coords)
    )
