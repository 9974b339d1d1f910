"""The norm's kernels, against torch's own batch norm in float64."""

import copy

import pytest
import torch
from oracle import random_coords
from torch.testing import assert_close

import sparseconv as sc
from sparseconv import ops
from sparseconv.backends import reference
from sparseconv.backends.reference import FixedNorm, Running


def assert_within_rounding(ours, exact, dtype):
    for result, expected in zip(ours, exact, strict=True):
        scale = float(expected.abs().max())
        assert_close(
            result.double(), expected, rtol=0, atol=scale * (torch.finfo(dtype).eps + 4e-6)
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("rows", "channels"), [(3, 1), (300, 40)])
@pytest.mark.parametrize(("adds", "relu"), [(False, False), (False, True), (True, True)])
def test_values_gradients_and_running_statistics(gpu, dtype, rows, channels, adds, relu):
    def results(norm, features, residual, grad, *vectors):
        leaves = [each.requires_grad_() for each in (features, *vectors[:2], residual)]
        output = norm(*leaves[:3], residual if adds else None, *vectors[2:])
        return [
            output.detach(),
            *vectors[2:],
            *torch.autograd.grad(output, leaves[: 3 + adds], grad),
        ]

    def ours(features, weight, bias, residual, *running):
        running = Running(*running, None, 0.3)
        return ops.batch_norm(features, weight, bias, 0.5, residual, relu, running)[0]

    def torchs(features, weight, bias, residual, *running):
        output = torch.nn.functional.batch_norm(features, *running, weight, bias, True, 0.3, 0.5)
        output = output if residual is None else output + residual
        return output.relu() if relu else output

    operands = [each.clone() for each in torch.randn(3, rows, channels).to(dtype)]
    operands[1][0] = 4  # Or the ReLU might stop every row.
    operands += [torch.rand(channels) + 1 for _ in range(4)]
    expected = results(torchs, *(each.double() for each in operands))
    assert_within_rounding(gpu(results, ours, *operands), [e.detach() for e in expected], dtype)


@pytest.mark.parametrize("rows", [129, 33_000])  # The second gives a program several blocks.
def test_a_mean_far_from_zero_and_a_first_row_far_from_the_mean(gpu, rows):
    features = torch.randn(rows, 2) + torch.tensor([1e4, 0])
    features[0, 1] = 1e5
    assert_close(
        gpu(gpu.backend.moments, features).double(),
        reference.moments(features.double()),
        rtol=1e-3,
        atol=0,
    )


@pytest.mark.parametrize("counts", [(5, 0, 200), (0, 0), (1, 0), (1,) * 300])
def test_the_rows_of_several_processes(gpu, counts):
    def shared(backend, features, grad, vectors):
        running = Running(vectors[0], vectors[1], features.new_zeros((), dtype=torch.int64), 0.3)
        find = reference.moments if len(counts) > 3 else backend.moments
        pooled = backend.pool_moments(torch.stack([*map(find, features.split(counts))]), running)
        norm = FixedNorm(pooled[1], pooled[2], vectors[2], vectors[3], 0.1)
        sums = backend.norm_sums(features, norm, grad)
        own = backend.norm_input_gradient(features[:4], norm, grad[:4], sums, pooled[0])
        return pooled, *running[:3], sums, own

    operands = torch.randn(sum(counts), 3) + 2, torch.randn(sum(counts), 3), torch.rand(4, 3) + 1
    expected = shared(reference, *(each.double() for each in operands))
    assert_close(
        gpu(shared, gpu.backend, *operands), expected, check_dtype=False, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"dtype": torch.half}]
)
def test_a_layer_keeps_the_statistics_that_torchs_does(gpu, options):
    def trained(layer, batches, call):
        for features in batches:
            call(layer, features.to(layer.running_mean.dtype))
        return [
            *layer.buffers(),
            call(layer.eval(), features.to(layer.running_mean.dtype)).detach(),
        ]

    def sparse(layer, features):
        with torch.no_grad():
            return layer(sc.SparseTensor(features, coords.to(features.device))).features

    coords, batches = random_coords(9, (5, 5)), torch.randn(3, 9, 40)
    ours = gpu(trained, sc.nn.BatchNorm(40, **options), copy.copy(batches), sparse)
    expected = trained(torch.nn.BatchNorm1d(40, **options), batches, torch.nn.Module.__call__)
    assert_close(ours, expected, rtol=4e-3, atol=2e-3)
