"""Activations. Their usual forms hold a slope or a bound as float32, whatever the tensor's type."""

from ..graph import DOUBLE, Value, op
from .elementwise import expm1
from .registry import corrects, typed


@corrects("hardtanh")
def _hardtanh(values: Value, min_val: float = -1, max_val: float = 1) -> Value:
    return op.Clip(values, typed(min_val, values.dtype), typed(max_val, values.dtype))


@corrects("leaky_relu")
def _leaky_relu(values: Value, slope: float = 0.01) -> Value:
    if values.dtype != DOUBLE:
        return op.LeakyRelu(values, alpha=float(slope))
    return op.Where(values > 0.0, values, values * typed(slope, DOUBLE))


@corrects("hardsigmoid")
def _hardsigmoid(values: Value) -> Value:
    return _hardtanh(typed(values + 3.0, values.dtype), 0, 6) / typed(6, values.dtype)


@corrects("hardswish")
def _hardswish(values: Value) -> Value:
    return values * _hardsigmoid(values)


@corrects("softplus")
def _softplus(values: Value, beta: float = 1, threshold: float = 20) -> Value:
    factor = typed(beta, values.dtype)
    is_linear = values * factor > typed(threshold, values.dtype)
    return op.Where(is_linear, values, op.Softplus(values * factor) / factor)


@corrects("sigmoid")
def _sigmoid(values: Value) -> Value:
    """ONNX Runtime's is off by up to 1e-7, which is all of a small probability."""
    return op.Reciprocal(op.Exp(-values) + typed(1, values.dtype))


@corrects("silu")
def _silu(values: Value) -> Value:
    return values * _sigmoid(values)


@corrects("glu")
def _glu(values: Value, dim: int = -1) -> Value:
    signal, gate = op.Split(values, axis=dim, num_outputs=2)
    return signal * _sigmoid(typed(gate, values.dtype))


@corrects("log_sigmoid")
def _log_sigmoid(values: Value) -> Value:
    return -op.Softplus(-values)


@corrects("elu")
def _elu(values: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    """ONNX Runtime's subtracts one from the exponential, so small values vanish."""
    below = expm1(typed(values * float(input_scale), values.dtype))
    return op.Where(values > 0.0, values * float(scale), below * typed(alpha * scale, values.dtype))


@corrects("celu")
def _celu(values: Value, alpha: float = 1) -> Value:
    return _elu(values, alpha, 1, 1 / alpha)


@corrects("selu")
def _selu(values: Value) -> Value:
    return _elu(values, 1.6732632423543772, 1.0507009873554805)
