// The two matrix primitives. `table[tap][row]` names the input row that an output row reads through
// a tap; an entry that is not an input row means that it reads nothing.
#pragma once

#include "matrix.h"
#include "simd.h"

namespace sparseconv {

// output[row] = bias + the sum over taps of weight[:, :, :, tap] @ input[table[tap][row]].
// `bias` may be null. The bits of the result do not depend on `threads`.
template <class T>
void gather_multiply(Matrix<const T> input, Weight<const T> weight, const T* bias,
                     Matrix<const i32> table, Matrix<T> output, const Kernels<T>& kernels,
                     int threads);

// result[:, :, :, tap] = the sum over rows of outer(grad[row], input[table[tap][row]]).
template <class T>
void weight_gradient(Matrix<const T> input, Matrix<const T> grad, Matrix<const i32> table,
                     Weight<T> result, const Kernels<T>& kernels, int threads);

// How one group's output channels are cut into panels of nearly equal width.
struct Panels {
  i64 padded;  // the channels, rounded up to whole vectors
  i64 step;    // the width of each panel but perhaps the last

  template <class T>
  Panels(i64 channels, const Kernels<T>& kernels)
      : padded(round_up(channels, kernels.lanes)),
        step(even_part(padded / kernels.lanes, kernels.max_vectors) * kernels.lanes) {}

  i64 count() const { return divide_up(padded, step); }
  i64 width(i64 first) const { return std::min(step, padded - first); }
};

// The least stride of at least `size` that is an odd number of cache lines. Rows so spaced fall in
// different cache sets, where a power of two would put them all in a few.
template <class T>
constexpr i64 odd_lines(i64 size) {
  constexpr i64 line = kCacheLine / sizeof(T);
  return (divide_up(size, line) | 1) * line;
}

// Appends the pairs of one tap's entries [begin, end) to lists that hold `count`, and returns the
// new count. The lists need room for one entry per column, since the loop does not branch.
inline i64 compact(const i32* entries, i64 begin, i64 end, i64 input_rows, i32* sources,
                   i32* targets, i64 count) {
  for (i64 column = begin; column < end; ++column) {
    const i32 source = entries[column];
    sources[count] = source;
    targets[count] = column;
    count += static_cast<u32>(source) < input_rows;
  }
  return count;
}

}  // namespace sparseconv
