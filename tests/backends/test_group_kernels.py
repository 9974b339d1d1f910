"""The CPU's kernels over rows that share an index, against plain definitions in float64."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sparseconv as sc
from sparseconv import functional, ops
from sparseconv.backends import cpu, cpu_groups, reference
from sparseconv.cache import Cache


@pytest.fixture(params=cpu.SIMD_LEVELS)
def level(request, monkeypatch):
    monkeypatch.setattr(cpu, "SIMD", request.param)


def index_of(sizes):
    """Rows of each number in turn, shuffled."""
    index = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return index[torch.randperm(len(index))]


def values_and_gradients(function, inputs, grad, dtype):
    leaves = [each.to(dtype).requires_grad_() for each in map(torch.detach, inputs)]
    output = function(*leaves)
    return [
        each.double() for each in (output, *torch.autograd.grad(output, leaves, grad.to(dtype)))
    ]


def dense_attention(qkv, groups, heads):
    q, k, v = qkv.unflatten(1, (3, heads, -1)).unbind(1)
    scores = torch.einsum("nhc,mhc->hnm", q, k) / q.shape[2] ** 0.5
    shares = scores.masked_fill(groups[:, None] != groups, -torch.inf).softmax(2)
    return torch.einsum("hnm,mhc->nhc", shares, v).flatten(1)


@pytest.mark.parametrize(("heads", "depth"), [(1, 1), (3, 5), (2, 16), (1, 40)])
@pytest.mark.parametrize("spread", [1, 6])  # With 6, most queries attend to a single key.
def test_attention_in_groups_of_every_size(level, heads, depth, spread):
    groups = index_of([1, 0, 2, 3, 7, 8, 9, 16, 17, 33, 270])  # 270 is several blocks of keys.
    qkv = torch.randn(len(groups), 3 * heads * depth) * spread
    grad = torch.randn(len(groups), heads * depth)
    found, exact = (
        values_and_gradients(function, [qkv], grad, dtype)
        for function, dtype in [
            (lambda qkv: ops.attention(qkv, groups, heads, Cache(is_fixed=True)), torch.float32),
            (lambda qkv: dense_attention(qkv, groups, heads), torch.float64),
        ]
    )
    for ours, theirs in zip(found, exact, strict=True):  # A score's rounding grows with its size.
        assert (ours - theirs).norm() <= 1e-5 * spread * theirs.norm()


def test_a_nan_reaches_only_its_own_head_of_its_own_group(level, threads):
    threads(1)  # The groups then follow each other through one thread's scratch memory.
    groups, qkv, grad = index_of([20, 3, 11]), torch.randn(34, 3 * 10), torch.randn(34, 10)
    results = []
    for value in 1.0, torch.nan:
        qkv[groups.argmin(), ::10] = value
        output, softmax = cpu_groups.attention(qkv, groups, 2)
        grads = cpu_groups.attention_gradient(qkv, groups, 2, output, softmax, grad)
        results.append(torch.cat([output, grads], 1).unflatten(1, (4, 2, 5)).transpose(1, 2))
    is_spoilt = (groups == 0)[:, None] & torch.tensor([True, False])
    assert results[1][is_spoilt].isnan().all()
    assert torch.equal(*(each[~is_spoilt] for each in results))


def test_attention_allows_an_edit_of_its_result_and_refuses_a_second_derivative():
    groups, qkv = index_of([5, 4]), torch.randn(9, 12, requires_grad=True)
    grads = [
        torch.autograd.grad(function(qkv).relu_().sum(), qkv, create_graph=True)[0]
        for function in (
            lambda qkv: ops.attention(qkv, groups, 2, Cache(is_fixed=True)),
            lambda qkv: dense_attention(qkv, groups, 2).clone(),
        )
    ]
    assert_close(*grads)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        grads[0].square().sum().backward()


def normed(samples, groups):
    """`group_norm` as a function of the features, the weight and the bias."""
    coords = torch.stack([samples, torch.arange(len(samples))], 1)
    return lambda features, *affine: (
        functional.group_norm(sc.SparseTensor(features, coords), groups, *affine).features
    )


def plain_norm(samples, groups):
    def norm(features, weight, bias):
        result = torch.zeros_like(features)
        for own in (samples == sample for sample in samples.unique()):
            parts = features[own].unflatten(1, (groups, -1))
            variance, mean = torch.var_mean(parts, (0, 2), correction=0, keepdim=True)
            result[own] = ((parts - mean) / (variance + 1e-5).sqrt()).flatten(1)
        return result * weight + bias

    return norm


@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (6, 2), (70, 70), (96, 8)])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_group_norm_over_several_tasks_and_far_from_zero(level, channels, groups, is_sorted):
    samples = index_of([2000, 0, 1, 130])
    samples = samples.sort().values if is_sorted else samples
    features = torch.randn(len(samples), channels) + 100 * samples[:, None] + 50
    inputs, grad = [features, *torch.randn(2, channels)], torch.randn_like(features)
    inputs[1][-1] = 0  # That channel's input still has a gradient, through its group's statistics.
    found = values_and_gradients(normed(samples, groups), inputs, grad, torch.float32)
    exact = values_and_gradients(plain_norm(samples, groups), inputs, grad, torch.float64)
    for ours, theirs in zip(found, exact, strict=True):  # A mean of 350 is rounded by 1.5e-5.
        assert (ours - theirs).abs().max() <= 1e-4 * max(theirs.abs().max(), 1)


def test_a_samples_norm_has_the_same_bits_in_any_batch_on_any_threads(threads):
    samples, features = index_of([3000, 500]), torch.randn(3500, 64)
    own = samples == 0
    threads(1)
    alone = normed(samples[own], 4)(features[own])
    threads(3)
    assert torch.equal(normed(samples, 4)(features)[own], alone)


@pytest.mark.parametrize("channels", [3, 20, 130])
@pytest.mark.parametrize("count", [2, 4000])
def test_sums_and_maxima_of_few_parts_and_of_many(threads, channels, count):
    threads(3)
    features = torch.randint(-3, 4, (5000, channels)).float()  # with many ties
    features[7, 1], index = torch.nan, torch.randint(count, (5000,))
    for name in "sum_rows", "mean_rows", "argmax_rows":
        found, expected = (getattr(each, name)(features, index, count) for each in (cpu, reference))
        assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("groups", "size"), [(3, 2), (5, 4), (16, 4), (2, 8), (3, 8)])
def test_convolution_in_groups_that_share_a_vector(level, groups, size, dtype):
    table = torch.randint(-700, 700, (5, 700)).clamp(min=-1).int()
    features, grad = torch.randn(2, 700, groups * size, dtype=dtype)
    features[table[0].max(), size] = torch.nan  # It must stay in its group.
    weight, bias = torch.randn(groups, size, size, 5, dtype=dtype), grad[0]
    for name, operands in [
        ("gather_multiply", (features, weight, bias, table, False)),
        ("gather_multiply", (features, weight.transpose(1, 2), None, table, True)),
        ("weight_gradient", (features, grad, table, groups)),
    ]:
        found, expected = (getattr(each, name)(*operands) for each in (cpu, reference))
        assert_close(found, expected, equal_nan=True, rtol=1e-5, atol=1e-4)


def test_a_long_sum_in_narrow_groups_stays_accurate(threads):
    threads(1)
    rows = torch.full((400_000, 8), 0.1)
    found = cpu.weight_gradient(rows, rows, torch.arange(len(rows)).int()[None], 2)
    assert_close(found, torch.full_like(found, 4000), rtol=5e-5, atol=0)


def test_a_lone_site_has_no_gradient_through_its_instance_norm(level):
    features, weight = torch.randn(3, 20, requires_grad=True), torch.randn(20)
    output = normed(torch.arange(3), 20)(features, weight, None, 1e-12)
    assert torch.autograd.grad(output, features, torch.randn(3, 20))[0].eq(0).all()


@pytest.mark.parametrize(
    "layer", [sc.nn.GroupNorm(2, 6), lambda x: functional.window_attention(x, 1, 4)]
)
def test_an_input_may_be_edited_before_the_backward_pass(layer):
    features, grads = torch.randn(9, 6, requires_grad=True), []
    for factor in 1, 5:
        x = sc.SparseTensor(
            features.clone(), torch.stack([torch.zeros(9), torch.arange(9)], 1).int()
        )
        loss = layer(x).features.pow(3).sum()
        x.features.mul_(factor)
        grads.append(torch.autograd.grad(loss, features)[0])
    assert torch.equal(*grads)


def test_group_norm_in_a_checkpoint_of_which_a_tracer_sees_one_pass():
    features, norm = torch.randn(9, 4, requires_grad=True), normed(index_of([5, 4]), 2)
    with FlopCounterMode(display=False):
        output = checkpoint(norm, features, use_reentrant=False)
    assert_close(*(torch.autograd.grad(y.pow(3).sum(), features) for y in (output, norm(features))))
