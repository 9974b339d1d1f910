"""What the layers should compute, by dense PyTorch. Nothing here comes from the library."""

import itertools
import math

import torch
import torch.nn.functional as F


def random_coords(count, shape, batch_size=1):
    """Distinct sites within `shape`, in random order."""
    cells = torch.randperm(batch_size * math.prod(shape))[:count]
    return torch.stack(torch.unravel_index(cells, (batch_size, *shape)), 1)


def densify(features, coords, shape, batch_size):
    dense = features.new_zeros(batch_size, *shape, features.shape[1])
    return dense.index_put(tuple(coords.long().T), features).movedim(-1, 1)


def read(dense, coords):
    return dense.movedim(1, -1)[tuple(coords.long().T)]


def site_set(coords):
    sites = set(map(tuple, coords.tolist()))
    assert len(sites) == len(coords)
    return sites


def active_sites(dense):
    return site_set((dense != 0).any(1).nonzero())


def conv(x, weight, bias, stride, padding, dilation, groups):
    """torch's convolution. Past three dimensions, a sum of such over the first axis's taps."""
    if x.ndim <= 5:
        function = (F.conv1d, F.conv2d, F.conv3d)[x.ndim - 3]
        return function(x, weight, bias, stride, padding, dilation, groups)
    x = F.pad(x.movedim(2, -1), (padding[0], padding[0])).movedim(-1, 1)
    size = (x.shape[1] - dilation[0] * (weight.shape[2] - 1) - 1) // stride[0] + 1
    total = 0
    for tap in range(weight.shape[2]):
        planes = x[:, tap * dilation[0] :: stride[0]][:, :size].flatten(0, 1)
        rest = stride[1:], padding[1:], dilation[1:], groups
        total = total + conv(planes, weight[:, :, tap], None if tap else bias, *rest)
    return total.unflatten(0, (-1, size)).movedim(1, 2)


def same_conv(x, weight, bias, dilation, groups):
    """As `padding="same"`, which puts an odd cell of padding at the far end."""
    spans = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
    x = F.pad(x, [side for span in reversed(spans) for side in (span // 2, span - span // 2)])
    return conv(x, weight, bias, [1] * len(spans), [0] * len(spans), dilation, groups)


def conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation):
    """torch's transposed convolution, extended to more dimensions as `conv` is."""
    if x.ndim <= 5:
        function = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[x.ndim - 3]
        return function(x, weight, bias, stride, padding, output_padding, groups, dilation)
    planes, taps = x.shape[2], weight.shape[2]
    size = (planes - 1) * stride[0] + dilation[0] * (taps - 1) + output_padding[0] + 1
    rest = stride[1:], padding[1:], output_padding[1:], groups, dilation[1:]
    output = [conv_transpose(0 * x[:, :, 0], weight[:, :, 0], bias, *rest)] * size
    for plane, tap in itertools.product(range(planes), range(taps)):
        at = plane * stride[0] + tap * dilation[0]
        output[at] = output[at] + conv_transpose(x[:, :, plane], weight[:, :, tap], None, *rest)
    return torch.stack(output[padding[0] : size - padding[0]], 2)


def assert_same_values_and_gradients(actual, expected, inputs, **tolerance):
    torch.testing.assert_close(actual, expected.to(actual.dtype), **tolerance)
    upstream = torch.randn_like(actual)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, upstream),
        torch.autograd.grad(expected, inputs, upstream.to(expected.dtype)),
        **tolerance,
    )
