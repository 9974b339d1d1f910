"""Makes Triton's interpreter round as a GPU does, and bounds the error that results.

Left alone, the interpreter adds in NumPy's blocked order, ignores TF32 and truncates to bfloat16.
"""

import ctypes

import numpy as np
import torch

UNIT_ROUNDOFF = 2**-24  # of float32


def round_as_hardware(patch, library):
    """`library` is host_products.cpp, loaded."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder, reductions = interpreter.InterpreterBuilder, interpreter.ReduceOps
    cast, exact_sum = builder.cast_impl, reductions.sum

    def rounding_cast(self, source, wanted):
        kinds = source.dtype.scalar, wanted.scalar
        if kinds == (tl.bfloat16, tl.float32):
            data = (source.data.astype(np.uint32) << 16).view(np.float32)
        elif kinds == (tl.float32, tl.bfloat16):
            data = torch.from_numpy(source.data.copy()).bfloat16().view(torch.uint16).numpy()
        else:
            return cast(self, source, wanted)
        return interpreter.TensorHandle(data, wanted.scalar)

    def dot(self, left, right, start, precision, _):
        is_single = left.dtype.scalar == tl.float32
        is_tf32 = is_single and precision.name == "TF32"
        factors = [self.cast_impl(each, tl.float32).data.copy() for each in (left, right)]
        if is_tf32:
            factors = [(each.view(np.int32) & -0x2000).view(np.float32) for each in factors]
        sums = start.data.copy()
        pointers = [ctypes.c_void_p(each.ctypes.data) for each in (*factors, sums)]
        library.multiply_add(*pointers, *left.data.shape, sums.shape[1], is_tf32 or not is_single)
        return interpreter.TensorHandle(sums, tl.float32)

    def chained_sum(self, values):
        """A GPU's order depends on its layout of threads, and one chain is the least accurate."""
        if not values.dtype.is_floating():
            return exact_sum(self, values)
        last = [-1] if self.keep_dims else -1
        sums = np.cumsum(values.handle.data, self.axis).take(last, self.axis)
        return self.to_tensor(sums, values.dtype)

    patch.setattr(builder, "cast_impl", rounding_cast)
    patch.setattr(builder, "create_dot", dot)
    patch.setattr(reductions, "sum", chained_sum)


def nearest_tf32(values):
    """With eleven significant bits. A tie goes away from zero, as in PTX's `cvt.rna.tf32.f32`."""
    fraction, exponent = values.double().frexp()
    return ((fraction.abs() * 2**11 + 0.5).floor() / 2**11).copysign(fraction).ldexp(exponent)


def summation_error(terms, squares, on_tensor_cores=False):
    """Bounds the error of float32 sums of so many zero-mean terms, given their sums of squares.

    With `norm` the root of `squares`, a partial sum stays within 4 norms, and their root mean
    square within 2.3. Rounding one to nearest has a deviation of at most `u / sqrt(3)` of it. Those
    errors are independent, so six deviations of their total are `8 * sqrt(terms) * u * norm`.

    Tensor cores truncate by up to `2 * u` of the partial sum for every four terms, and those errors
    share a sign. They add `2 * terms * u * norm`.
    """
    return (8 * terms.sqrt() + 2 * terms * on_tensor_cores) * UNIT_ROUNDOFF * squares.sqrt()


def assert_within(actual, exact, error):
    """`actual` is a float32 result within `error` of `exact`, rounded once more to its own type."""
    assert actual.shape == exact.shape
    kind, is_finite = torch.finfo(actual.dtype), exact.isfinite()
    limit = error + (exact.abs() + error + kind.tiny) * kind.eps / 2
    shares = ((actual - exact).abs() / limit)[is_finite]
    assert (shares <= 1).all(), f"an error is {shares.max():.3g} times its bound"
    rest = actual.double()[~is_finite], exact[~is_finite]
    torch.testing.assert_close(*rest, equal_nan=True)
