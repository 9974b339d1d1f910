"""The kernels that skip zeros, against the reference and against the loop that skips none."""

import pytest
import torch
from torch.testing import assert_close

from sparseconv.backends import _native, cpu, native, reference

ROWS = 1100  # Enough for the weight gradient and the masked product to skip.
# Groups, outputs and inputs: one slice and several, odd sizes, and a last panel that is narrow.
SHAPES = [(1, 64, 32), (1, 96, 96), (1, 104, 97), (2, 64, 65), (1, 270, 40), (1, 64, 300)]


@pytest.fixture(params=cpu.SIMD_LEVELS, autouse=True)
def level(request, monkeypatch):
    monkeypatch.setattr(cpu, "SIMD", request.param)


def table_of(rows):
    """Its taps have most of their pairs, a few, and fewer than are worth skipping for."""
    is_active = torch.rand(3, rows) < torch.tensor([[0.8], [0.1], [0.004]])
    return torch.randint(rows, (3, rows)).where(is_active, -1).int()


def mostly_zeros(rows, channels):
    """With some rows that have no zero, and some that have nothing else."""
    x = torch.randn(rows, channels)
    is_kept = torch.rand(rows, channels) < 0.15
    is_kept[3::50], is_kept[4::50] = True, False
    return x.where(is_kept, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("groups", "outputs", "inputs"), SHAPES)
def test_rows_get_the_same_bits_beside_dense_rows(groups, outputs, inputs, dtype):
    x, table = mostly_zeros(ROWS, groups * inputs).to(dtype), table_of(ROWS)
    weight = torch.randn(groups, outputs, inputs, 3).to(dtype)
    alone = cpu.gather_multiply(x, weight, None, table, False)
    batch = torch.cat([x, x.new_ones(9 * ROWS, x.shape[1])])
    assert torch.equal(alone, cpu.gather_multiply(batch, weight, None, table, False))
    exact = reference.gather_multiply(x.double(), weight.double(), None, table, False)
    assert_close(alone, exact.to(dtype), rtol=1e-5 if dtype == torch.float32 else 0.01, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("groups", "outputs", "inputs"), SHAPES)
def test_the_weight_gradient_of_sparse_features(groups, outputs, inputs, dtype):
    x, table = mostly_zeros(ROWS, groups * inputs).to(dtype), table_of(ROWS)
    grad = torch.randn(ROWS, groups * outputs).to(dtype)
    exact = reference.weight_gradient(x.double(), grad.double(), table, groups)
    found = cpu.weight_gradient(x, grad, table, groups, wide=True)
    assert_close(found, exact.float(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("channel", [5, 95])  # in the first slice, and in the last
def test_zero_times_infinity_is_still_nan(value, channel):
    x, table = mostly_zeros(ROWS, 96), table_of(ROWS)
    weight, grad = torch.randn(1, 96, 96, 3), torch.randn(ROWS, 96)
    row = int((table[0] >= 0).nonzero()[300])
    weight[0, 70, channel, 0] = grad[row, channel] = x[table[0, row], 40] = value
    for name, operands in [
        ("gather_multiply", (x, weight, None, table, False)),
        ("weight_gradient", (x, grad, table, 1)),
    ]:
        found, expected = (getattr(each, name)(*operands) for each in (cpu, reference))
        assert expected.isnan().any()
        assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(64, 32), (96, 97), (128, 64), (256, 200)])
def test_a_masked_product_is_the_whole_one_where_the_mask_is_not_zero(outputs, inputs, in_place):
    mask, table, order = mostly_zeros(ROWS, inputs), table_of(ROWS), torch.randperm(ROWS)
    weight, grad = torch.randn(1, outputs, inputs, 3), torch.randn(ROWS, outputs)
    whole = reference.gather_multiply(
        grad.double(), weight.double().transpose(1, 2), None, table, True
    )
    expected = whole.float().where(mask != 0, 0)
    result = mask if in_place else torch.full_like(mask, torch.nan)
    rules = table[:, order].contiguous(), order.int(), True
    operands = grad, weight, *rules, None if in_place else mask, result
    assert native.call(_native.masked_multiply, *operands, cpu.SIMD)
    assert_close(result, expected, rtol=1e-5, atol=1e-4)


def test_a_masked_product_declines_a_dense_mask_and_leaves_it_alone():
    mask = torch.ones(ROWS, 64)
    operands = torch.randn(ROWS, 64), torch.randn(1, 64, 64, 3), table_of(ROWS), None, False, None
    assert not native.call(_native.masked_multiply, *operands, mask, cpu.SIMD)
    assert mask.eq(1).all()
