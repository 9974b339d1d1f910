// The two matrix primitives. `table[tap][row]` names the input row that an output row reads through
// a tap; an entry that is not an input row means that it reads nothing.
#pragma once

#include "matrix.h"
#include "simd.h"

namespace sparseconv {

// Unless `order` is null, column `c` is for output row `order[c]`: the work then follows the sites
// through space, though their rows lie anywhere.
struct Table : Matrix<const i32> {
  const i32* order;
};

// The numbers that `pack` writes for a weight.
template <class T>
i64 packed_size(Weight<const T> weight, const Kernels<T>& kernels);

// Lays a weight out in the order in which `gather_multiply` reads it.
template <class T>
void pack(Weight<const T> weight, T* packed, const Kernels<T>& kernels, int threads);

// output[row] = epilogue(the sum over taps of weight[:, :, :, tap] @ input[table[tap][row]]), with
// the weight's taps in reverse order if `mirrored`. If `packed` is null, the weight is packed anew.
// The bits of the result depend on neither `threads` nor the table's order.
template <class T>
void gather_multiply(Matrix<const T> input, Weight<const T> weight, const T* packed, bool mirrored,
                     Epilogue<T> epilogue, Table table, Matrix<T> output, const Kernels<T>& kernels,
                     int threads);

// result[:, :, :, tap] = the sum over rows of outer(grad[row], input[table[tap][row]]).
// `result` has no gaps or overlaps, and its taps, its outputs or its inputs are innermost.
template <class T>
void weight_gradient(Matrix<const T> input, Matrix<const T> grad, Table table, Weight<T> result,
                     const Kernels<T>& kernels, int threads);

}  // namespace sparseconv
