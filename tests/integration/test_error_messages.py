"""Bad input gets a Python error that names it."""

import pytest
import torch

import sparseconv as sc
from sparseconv import SparseTensor

F2, C2 = torch.ones(2, 3), torch.tensor([[0, 1, 2, 3], [1, 4, 5, 6]])
X, W, P = SparseTensor(F2, C2), torch.ones(4, 3, 3, 3, 3), torch.zeros(2, 3)
WRAPS = torch.tensor([[0, -1], [0, 0]]).view(torch.uint64)
conv = sc.functional.conv
CASES = [
    (lambda: SparseTensor(F2, C2[[0, 0]]), r"rows 0 and 1 are both \[0, 1, 2, 3\].*reduce="),
    (lambda: SparseTensor(F2, C2, reduce="min"), "reduce must be one of"),
    (lambda: SparseTensor(F2.long(), C2, reduce="mean"), "torch.int64"),
    (lambda: SparseTensor(F2, C2.float()), "coords must hold integers.*voxelize"),
    (lambda: SparseTensor(F2, C2.bool()), "coords must hold integers"),
    (lambda: SparseTensor(F2, C2, spatial_shape=6), r"row 1.*outside spatial_shape \(6, 6, 6\)"),
    (lambda: SparseTensor(F2, C2 - torch.tensor([0, 2, 0, 0]), spatial_shape=9), "row 0.*outside"),
    (lambda: SparseTensor(F2, C2[:, 1:], spatial_shape=(9, 9, 9)), "after the sample index"),
    (lambda: SparseTensor(F2, C2 - 1), "sample index"),
    (lambda: SparseTensor(F2, C2, batch_size=1), "batch_size is 1"),
    (lambda: SparseTensor(F2, C2, batch_size=2.0), "batch_size must be an integer"),
    (lambda: SparseTensor(F2, C2 + torch.tensor([0, 0, 0, 2**32])), r"limit of 2\^30"),
    (lambda: SparseTensor(F2, WRAPS), r"limit of 2\^30"),
    (lambda: SparseTensor(F2, C2[:, :1]), "sample column"),
    (lambda: SparseTensor(F2, C2.repeat(1, 2)), "1 to 6 spatial"),
    (lambda: SparseTensor(F2[:1], C2), "features has 1 rows but coords has 2"),
    (lambda: SparseTensor(F2[:1], C2, reduce="sum"), "features has 1 rows but coords has 2"),
    (lambda: SparseTensor(F2[0], C2), r"features must be \[N, C\]"),
    (lambda: SparseTensor(None, C2), "not NoneType"),
    (lambda: SparseTensor(F2.to("meta"), C2), "features is on meta but coords is on cpu"),
    (lambda: SparseTensor.from_dense(F2), r"\[B, C, \*space\]"),
    (lambda: X.with_features(F2[:1]), "1 rows"),
    (lambda: X.to_dense(spatial_shape=10**6), "GiB"),
    (lambda: X + X.with_features(F2[:, :1]), "3 and 1 channels"),
    (lambda: sc.cat([]), "at least one"),
    (lambda: sc.cat([X, F2]), "input 1 must be a SparseTensor"),
    (lambda: sc.batch([X, SparseTensor(F2, C2[:, :3])]), "3 and 2 dimensions"),
    (lambda: sc.nn.CAddTable()(X), "a list"),
    (lambda: conv(F2, W), "must be a SparseTensor"),
    (lambda: conv(X, W[:, :2]), "takes 2 channels, but the input has 3"),
    (lambda: conv(SparseTensor(F2, C2[:, 1:]), W), "needs 4 columns, the sample index first"),
    (lambda: conv(X, W.double()), "weight is torch.float64 but the features are torch.float32"),
    (lambda: conv(X.to(torch.int32), W.int()), "features must be float"),
    (lambda: conv(X, W.to("meta")), "weight is on meta"),
    (lambda: conv(X, W[:0]), "weight must be"),
    (lambda: conv(X, W, torch.ones(3)), r"bias must have shape \[4\]"),
    (lambda: conv(X, W, groups=3), "groups=3"),
    (lambda: conv(X, W, stride=0), "stride must be from 1"),
    (lambda: conv(X, W, stride=(1, 2)), "stride must be one number or 3"),
    (lambda: conv(X, W, padding=-1), "padding must be from 0"),
    (lambda: conv(X, W, padding="same"), "padding must be an integer"),
    (lambda: conv(X, W, dilation=2**30), r"more than 2\^30 cells"),
    (lambda: conv(X, W, sites="all"), "sites must be one of"),
    (lambda: conv(X, W, target=C2), "target must be"),
    (lambda: conv(X, W, target=SparseTensor(F2, C2[:, :2])), "target has 1 dimensions"),
    (lambda: conv(SparseTensor(F2, C2, spatial_shape=7), W, dilation=4), "which is empty"),
    (lambda: sc.nn.Conv3d(3, 4, 100), "taps"),
    (lambda: sc.nn.Conv3d(3, 4, 3, groups=2), "groups=2 must divide"),
    (lambda: sc.nn.Conv3d(0, 4, 3), "in_channels must be from 1"),
    (lambda: sc.nn.ConvTranspose3d(3, 4, 2, 2, output_padding=2), "output_padding must be less"),
    (lambda: sc.nn.BatchNorm(4)(X), "takes 4 channels"),
    (lambda: sc.nn.BatchNorm(3, device="meta")(X), "is on meta"),
    (lambda: sc.nn.Linear(4, 2)(X), "takes 4 channels"),
    (lambda: sc.nn.ResidualBlock(3, 3, dimensions=5), "dimensions must be from 1 to 4"),
    (lambda: sc.models.UNet(3, 2, up_channels=[8]), "up_channels needs 3 widths"),
    (lambda: sc.voxelize(P, F2, 0), "voxel_size must be positive"),
    (lambda: sc.voxelize(P, F2, float("nan")), "voxel_size must hold finite"),
    (lambda: sc.voxelize(P, F2, [1, 1]), "voxel_size must be one number or 3"),
    (lambda: sc.voxelize(P, F2[:1], 1), "features has 1 rows but points has 2"),
    (lambda: sc.voxelize(P, F2, 1, batch=torch.tensor([0, -1])), "sample index"),
    (lambda: sc.voxelize(P, F2, 1, batch=torch.zeros(2)), "batch must hold integers"),
]


@pytest.mark.parametrize(("call", "message"), CASES, ids=[message for _, message in CASES])
def test_the_error_names_the_cause(backend, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("size", [(5.0, 5.0), (5, True)])
def test_a_kernel_size_is_refused_even_after_its_integer_twin_was_used(size):
    x = sc.SparseTensor(torch.ones(1, 1), torch.tensor([[0, 9, 9]]))
    window = (1, 1), (0, 0), (1, 1)
    sc.functional.max_pool(x, tuple(map(int, size)), *window)
    with pytest.raises(TypeError, match="kernel_size must be an integer"):
        sc.functional.max_pool(x, size, *window)


@pytest.mark.parametrize("window", [(2, 2), (3, 2), (3, 1)])
def test_a_layer_on_bounds_past_int32(window):
    x = sc.SparseTensor(torch.ones(1, 1), torch.tensor([[0, 1]]), spatial_shape=2**30)
    with pytest.raises(ValueError, match="output spatial_shape must be from 1 to 2147483647"):
        sc.nn.Conv1d(1, 1, *window)(sc.nn.Unpool1d(8)(x))
