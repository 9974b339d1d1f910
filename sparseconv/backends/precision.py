"""What each lower precision does to a layer's operands, in plain torch: the definition of it.

Only the two factors of each product are rounded. Sums, epilogues and results are float32.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import checks

EXACT = "float32"
PRECISIONS = EXACT, "bfloat16", "int8"
ONLY_ON_CPUS = "precision 'int8' is for CPUs; on a GPU use 'bfloat16', which the tensor cores run"

_MIN_CHANNELS = 16  # With fewer, a layer's time goes to moving rows and not to multiplying them.
# Below either, torch's float32 product is as fast as quantising the rows and multiplying them.
_MIN_LINEAR_INPUTS, _MIN_LINEAR_WEIGHTS = 64, 2**13
_MAX_INPUTS = 2**15  # With more, a sum of int8 products might not fit 32 bits.
_LEAST_PEAK = 2.0**-100  # so that a scale has an inverse
_UNEVEN = 2  # octaves from the usual, past which an input gets a channel scale
_DISPUTED = 3  # octaves between two measures of an input's effect, past which neither will do
_MAX_SCALE = 60  # octaves


def precision_for(wanted: str, shape: Sequence[int], dtype: torch.dtype) -> str:
    """That of a layer with filters of this shape, on features of this type."""
    if wanted == EXACT:
        return EXACT
    checks.one_of("precision", wanted, PRECISIONS)
    return wanted if unsuited(shape) is None and dtype == torch.float32 else EXACT


def unsuited(shape: Sequence[int]) -> str | None:
    """Why a layer with filters of this shape is never rounded, or None if it can be."""
    groups, outputs, inputs, _ = shape
    if groups > 1:
        return "a layer with groups is never rounded"
    if min(outputs, inputs) < _MIN_CHANNELS:
        return f"under {_MIN_CHANNELS} channels, rounding gains no time"
    return f"sums of over {_MAX_INPUTS:,} inputs could overflow" if inputs > _MAX_INPUTS else None


def unsuited_linear(outputs: int, inputs: int) -> str | None:
    """Why a linear layer of this size is never rounded, or None if it can be."""
    if inputs < _MIN_LINEAR_INPUTS:
        return f"under {_MIN_LINEAR_INPUTS} inputs, a linear layer is as fast in float32"
    if outputs * inputs < _MIN_LINEAR_WEIGHTS:
        return f"under {_MIN_LINEAR_WEIGHTS:,} weights, a linear layer is as fast in float32"
    return unsuited((1, outputs, inputs, 1))


class Int8Weight(NamedTuple):
    """A weight in int8. It stands for `steps * scales * channel_scales`."""

    steps: Tensor  # [1, outputs, inputs, taps]: integers from -127 to 127, as floats
    scales: Tensor  # [outputs]
    channel_scales: Tensor | None  # [inputs], which rows are multiplied by. None if all are one.


def quantize_weight(weight: Tensor) -> Int8Weight | None:
    """Rounds [1, outputs, inputs, taps] to multiples of a scale for each output channel.

    The scale also keeps each sum of an even input's step and the next's within 128. Some
    processors add those two products in 16 bits, and so that cannot saturate.

    Small weights may meet large features, whose size would leave the row's other channels no
    steps. So an input with unusual weights gets a channel scale, and is rounded in proportion to
    its effect. If that effect is far greater on some outputs than on most, no channel scale suits
    all, and the result is None.
    """
    sizes = weight[0].abs().amax(2)
    effects = (sizes / sizes.amax(1, keepdim=True)).nan_to_num(0)  # [outputs, inputs]
    on_average, at_most = _octaves(effects.mean(0)), _octaves(effects.amax(0))
    if (on_average - at_most).abs().max() > _DISPUTED:
        return None
    octaves = ((on_average + at_most) / 2).round()
    is_uneven = octaves.abs() > _UNEVEN
    channel_scales = (octaves * is_uneven).exp2() if is_uneven.any() else None

    weight = weight if channel_scales is None else weight / channel_scales[:, None]
    pairs = weight[:, :, 0:-1:2] + weight[:, :, 1::2]
    peaks = torch.maximum(*(each.abs().amax((2, 3), keepdim=True) for each in (weight, pairs)))
    scales = _scales(peaks, 127)
    return Int8Weight((weight / scales).round_().nan_to_num_(0), scales.flatten(), channel_scales)


def quantize_rows(features: Tensor) -> Tensor:
    """Each row as multiples of its own scale: 0 to 255 or, if any is negative, -127 to 127.

    A row with an infinity or a NaN becomes all NaN.
    """
    peaks = features.abs().amax(1, keepdim=True).clamp(min=_LEAST_PEAK)
    steps = torch.where((features < 0).any(1, keepdim=True), 127.0, 255.0).to(features.dtype)
    exact = features.cpu().double() * (steps / peaks).cpu()  # Not every device has float64.
    return exact.round().to(features) * _scales(peaks, steps)


def rounded_operands(features: Tensor, weight: Tensor, precision: str) -> tuple[Tensor, Tensor]:
    """float32 values whose exact product is that of these two in a precision."""
    precision = precision_for(precision, weight.shape, features.dtype)
    if precision == "bfloat16":
        return features.bfloat16().float(), weight.bfloat16().float()
    if precision == "int8" and (quantized := quantize_weight(weight)):
        steps, scales, channel_scales = quantized
        rows = quantize_rows(features if channel_scales is None else features * channel_scales)
        return rows, steps * scales[:, None, None]
    return features, weight


def _scales(peaks: Tensor, steps: Tensor | int) -> Tensor:
    return (peaks.clamp(min=_LEAST_PEAK) / steps).where(peaks.isfinite(), torch.nan)


def _octaves(effects: Tensor) -> Tensor:
    """How far each is above or below the usual."""
    usual = effects.where(effects > 0, torch.nan).nanmedian()
    return (effects / usual).log2().nan_to_num(0).clamp(-_MAX_SCALE, _MAX_SCALE)
