"""Prepared convolutions on the GPU backend: the epilogue, edits in place, and refusals."""

import pytest
import torch
from gpu_arithmetic import UNIT_ROUNDOFF, assert_within
from test_gpu_kernels import DTYPES, error_of, random_table
from torch.testing import assert_close

from sparseconv.backends import reference
from sparseconv.backends.interface import RELU, Activation, Epilogue, FixedNorm, leaky_relu
from sparseconv.cache import TableCache
from sparseconv.rulebook import Rulebook


def prepared(backend, weight, dtype, epilogue, packs=True):
    return backend.prepare_convolution(backend.prepare_weight(weight, dtype, packs=packs), epilogue)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(2, 9, 5, 4), (1, 9, 72, 9), (6, 1, 1, 3)])  # One is split.
def test_a_norm_a_sum_and_an_activation_after_the_product(gpu, dtype, shape):
    groups, outputs, inputs, taps = shape
    sizes = (9, groups * inputs), shape, (groups * outputs,), (20, groups * outputs)
    features, weight, bias, residual = (torch.randn(size).to(dtype) for size in sizes)
    table, vectors = random_table(taps, 20, 9), torch.rand(4, groups * outputs) + 0.5

    def fused(backend, features, weight, bias, table, residual, vectors):
        epilogue = Epilogue(bias, FixedNorm(*vectors, 0.1), leaky_relu(0.25))
        kernel = prepared(backend, weight, features.dtype, epilogue)
        return kernel(features, Rulebook(table, None, cache=TableCache()), residual)[0]

    actual = gpu(fused, gpu.backend, features, weight, bias, table, residual, vectors)
    wide = [each.double() for each in (features, weight, bias, residual, vectors)]
    mean, variance, gain, shift = wide[4]
    scale, product = gain / (variance + 0.1).sqrt(), (*wide[:3], table, False)
    size = (reference.gather_multiply(*product).abs() + mean) * scale + shift + residual.abs()
    # The epilogue rounds eight times, and a GPU's `rsqrt` may be two last places off. A depthwise
    # layer instead stores its result in `dtype` before the norm, the sum and the activation.
    share = 12 * UNIT_ROUNDOFF + 3 * torch.finfo(dtype).eps / 2 * (outputs == inputs == 1)
    error = scale * error_of("gather_multiply", features, *product[1:]) + share * size
    assert_within(actual, fused(reference, *wide[:3], table, *wide[3:]), error)


def activated(gpu, values, activation, outputs=2):
    """Each of the values, through a weight of ones and an epilogue, with no rulebook."""

    def run(features, weight):
        kernel = prepared(gpu.backend, weight, features.dtype, Epilogue(activation=activation))
        return kernel(features, None, None)[0]

    return gpu(run, values[:, None], values.new_ones(1, outputs, 1, 1))


def test_a_relu_gives_zero_for_minus_infinity_and_keeps_nan(gpu):
    result = activated(gpu, torch.tensor([-torch.inf, torch.nan]), RELU)
    assert result[0].tolist() == [0, 0] and result[1].isnan().all()


@pytest.mark.filterwarnings("ignore:overflow encountered")  # The interpreter computes with NumPy.
@pytest.mark.parametrize("outputs", [1, 2])  # One output makes it depthwise.
@pytest.mark.parametrize(
    ("name", "define"),
    [
        ("silu", lambda x: x / (1 + (-x).exp())),
        ("gelu", lambda x: x * torch.special.ndtr(x)),
        ("gelu_tanh", lambda x: torch.nn.functional.gelu(x, approximate="tanh")),
    ],
)
def test_smooth_activations(gpu, name, define, outputs):
    values = torch.cat([torch.linspace(-8, 8, 65), torch.tensor([-1e30, -99, 99, 1e30, torch.nan])])
    expected = define(values.double()).float()[:, None].expand(-1, outputs)
    actual = activated(gpu, values, Activation(name), outputs)
    assert_close(actual, expected, rtol=1e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("inputs", [5, 300])  # The second splits the sum.
def test_with_no_rulebook_each_row_reads_itself(gpu, inputs):
    def run(features, weight):
        return prepared(gpu.backend, weight, features.dtype, Epilogue())(features, None, None)[0]

    features, weight = (torch.randint(-4, 5, size).float() for size in ((70, inputs), (9, inputs)))
    assert torch.equal(gpu(run, features, weight[None, :, :, None]), features @ weight.T)


@pytest.mark.parametrize("step", [1, 2])  # Strided vectors are copied for the kernel.
@pytest.mark.parametrize(("taps", "packs"), [(1, False), (3, False), (3, True)])
def test_a_prepared_convolution_follows_edits_in_place(gpu, step, taps, packs):
    def results(backend, features, weight, vectors, table):
        bias, *norm = vectors.clone()[:, ::step]
        weight, rulebook = weight.clone(), Rulebook(table, None)
        kernel = prepared(
            backend, weight, features.dtype, Epilogue(bias, FixedNorm(*norm, 1)), packs
        )
        found = [kernel(features, rulebook, None)[0]]
        for each in (bias, *norm) if packs else (bias, *norm, weight):
            each += 1
        return [*found, kernel(features, rulebook, None)[0]]

    operands = torch.rand(9, 4), torch.rand(1, 6, 4, taps), torch.rand(5, 6 * step)
    table = torch.randint(9, (taps, 7), dtype=torch.int32)
    assert_close(gpu(results, gpu.backend, *operands, table), results(reference, *operands, table))


@pytest.mark.parametrize("groups", [1, 4])
def test_a_prepared_convolution_refuses_what_does_not_fit(gpu, groups):
    x, table = torch.ones(5, 4, device=gpu.device), random_table(3, 6, 5).to(gpu.device)
    weight, fits = x.new_ones(groups, 4 // groups, 4 // groups, 3), Rulebook(table, None)
    for bias, *operands in (
        (None, x.half(), fits, None),
        (None, x[:, :3], fits, None),
        (None, x[0], fits, None),
        (None, x, None, None),
        (None, x, Rulebook(table[:2], None), None),
        (None, x, Rulebook(table.long(), None), None),
        (None, x, fits, x),
        (None, x, fits, x.new_ones(6, 4).half()),
        (x[0, :3], x, fits, None),
    ):
        with gpu.active(), pytest.raises(ValueError, match="has the wrong type, shape or device"):
            prepared(gpu.backend, weight, x.dtype, Epilogue(bias))(*operands)


def test_the_settings_follow_tf32(gpu, float32_precision):
    found = [float32_precision(name) or gpu.backend.settings() for name in ("ieee", "tf32", "ieee")]
    assert found[0] == found[2] != found[1]
