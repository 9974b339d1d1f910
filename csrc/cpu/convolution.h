// The two matrix primitives. `table[tap][row]` names the input row that an output row reads through
// a tap; an entry that is not an input row means that it reads nothing.
#pragma once

#include "matrix.h"
#include "simd.h"

namespace sparseconv {

// output[row] = bias + the sum over taps of weight[:, :, :, tap] @ input[table[tap][row]], with the
// weight's taps in reverse order if `mirrored`. `bias` may be null. The bits of the result do not
// depend on `threads`.
template <class T>
void gather_multiply(Matrix<const T> input, Weight<const T> weight, bool mirrored, const T* bias,
                     Matrix<const i32> table, Matrix<T> output, const Kernels<T>& kernels,
                     int threads);

// result[:, :, :, tap] = the sum over rows of outer(grad[row], input[table[tap][row]]).
// `result` is contiguous.
template <class T>
void weight_gradient(Matrix<const T> input, Matrix<const T> grad, Matrix<const i32> table,
                     Weight<T> result, const Kernels<T>& kernels, int threads);

}  // namespace sparseconv
