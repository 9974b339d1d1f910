// How the two matrix primitives cut up and lay out their work.
#pragma once

#include "simd.h"

namespace sparseconv {

// One group's output channels, cut into panels of nearly equal width.
struct Panels {
  i64 padded;  // the channels, rounded up to whole vectors
  i64 step;    // the width of each panel but perhaps the last

  template <class T>
  Panels(i64 channels, const Kernels<T>& kernels)
      : padded(round_up(channels, kernels.lanes)),
        step(even_part(padded / kernels.lanes, kernels.max_vectors) * kernels.lanes) {}

  i64 width(i64 first) const { return std::min(step, padded - first); }
};

// The active entries in some columns of one tap of a table.
struct Pairs {
  std::vector<i32> sources, targets;
  i64 tap = 0, count = 0;

  explicit Pairs(i64 room) : sources(room + kCompactSlack), targets(room + kCompactSlack) {}

  void append(Compact* compact, const i32* entries, i64 begin, i64 end, i64 input_rows) {
    count += compact(entries, begin, end, input_rows, &sources[count], &targets[count]);
  }
};

// The least stride of at least `size` that is an odd number of cache lines. Rows so spaced fall in
// different cache sets, where a power of two would put them all in a few.
template <class T>
constexpr i64 odd_lines(i64 size) {
  constexpr i64 line = kCacheLine / sizeof(T);
  return (divide_up(size, line) | 1) * line;
}

// to[c * to_stride + r] = from[r * from_stride + c * step]. torch keeps a weight's taps innermost
// and the kernels want its outputs there, so every weight passes through here.
template <class T>
void transpose(const T* from, i64 from_stride, i64 step, i64 rows, i64 columns, T* to,
               i64 to_stride) {
  if (from_stride == 1) {
    for (i64 c = 0; c < columns; ++c) std::copy_n(from + c * step, rows, to + c * to_stride);
    return;
  }
  if (step != 1 || rows < 4 || columns < 4) {
    for (i64 c = 0; c < columns; ++c) {
      for (i64 r = 0; r < rows; ++r) to[c * to_stride + r] = from[r * from_stride + c * step];
    }
    return;
  }
  typedef T Four __attribute__((vector_size(4 * sizeof(T)), aligned(sizeof(T)), may_alias));
  for (i64 top = 0; top < rows; top += 4) {
    const i64 r = std::min(top, rows - 4);  // The last block overlaps the one before.
    for (i64 left = 0; left < columns; left += 4) {
      const i64 c = std::min(left, columns - 4);
      Four in[4];
      for (int i = 0; i < 4; ++i) {
        in[i] = *reinterpret_cast<const Four*>(from + (r + i) * from_stride + c);
      }
      for (int i = 0; i < 4; ++i) {
        *reinterpret_cast<Four*>(to + (c + i) * to_stride + r) =
            Four{in[0][i], in[1][i], in[2][i], in[3][i]};
      }
    }
  }
}

}  // namespace sparseconv
