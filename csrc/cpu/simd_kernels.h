// The kernels that put results in their places, and an instruction set's whole table of kernels.
// Included as simd_vectors.h is.
#pragma once

#include "simd_multiply.h"
#include "simd_norm.h"
#include "simd_rows.h"

namespace sparseconv {
namespace {

// Finishes `Lanes` of a row at a time, and what is left over in narrower vectors.
template <int Lanes, class S>
SC_INLINE void store_row(const Epilogue<S>& epilogue, const S* residual, const Sum<S>* sums,
                         S* output, i64 at, i64 width) {
  using Part = Vector<Sum<S>, Lanes>;
  for (; at + Lanes <= width; at += Lanes) {
    Part value = load<Lanes>(sums + at);
    if (epilogue.scale) value *= load<Lanes>(epilogue.scale + at);
    if (epilogue.bias) value += load<Lanes>(epilogue.bias + at);
    if (residual) value += load<Lanes>(residual + at);
    if (epilogue.slope == 0) {
      value = value < 0 ? Part{} : value;
    } else if (epilogue.slope != 1) {
      value = value < 0 ? value * epilogue.slope : value;
    }
    store<Lanes>(output + at, value);
  }
  if constexpr (Lanes > 1) {
    if (at < width) store_row<Lanes / 2>(epilogue, residual, sums, output, at, width);
  }
}

template <int Lanes, class S>
void store_rows(const RowStore<S>& shared) {
  const RowStore<S> job = shared;
  const S* const residual = job.epilogue.residual;
  for (i64 row = 0; row < job.count; ++row) {
    const i64 start = job.places[row] * job.output_stride;
    const i64 later = job.places[row + 8 < job.count ? row + 8 : row] * job.output_stride;
    Sum<S>* const sums = job.sums + row * job.sums_stride;
    S* const output = job.output ? job.output + start : reinterpret_cast<S*>(sums);
    store_row<Lanes>(job.epilogue, offset(residual, start), sums, output, 0, job.width);
    if (job.words.data) {
      job.encode_row(output, job.width, job.words.gains,
                     job.words.data + job.places[row] * job.words.stride);
    }
    for (i64 at = 0; at < job.width; at += Lanes) {
      if (job.output) __builtin_prefetch(job.output + later + at, 1, 2);
      if (residual) __builtin_prefetch(residual + later + at, 0, 2);
      store<Lanes>(sums + at, Vector<Sum<S>, Lanes>{});
    }
  }
}

template <int Side, class T>
void transpose(const T* from, i64 from_stride, i64 step, i64 rows, i64 columns, T* to,
               i64 to_stride) {
  if (from_stride == 1) {
    for (i64 c = 0; c < columns; ++c) convert<Side>(from + c * step, to + c * to_stride, rows);
  } else if (step == 1 && rows >= Side && columns >= Side) {
    for (i64 top = 0; top < rows; top += Side) {
      const i64 r = top + Side < rows ? top : rows - Side;  // The last overlaps the one before.
      for (i64 left = 0; left < columns; left += Side) {
        const i64 c = left + Side < columns ? left : columns - Side;
        transpose_square<Side>(from + r * from_stride + c, from_stride, to + c * to_stride + r,
                               to_stride);
      }
    }
  } else if constexpr (Side > 2) {
    transpose<Side / 2>(from, from_stride, step, rows, columns, to, to_stride);
  } else {
    for (i64 c = 0; c < columns; ++c) {
      for (i64 r = 0; r < rows; ++r) to[c * to_stride + r] = from[r * from_stride + c * step];
    }
  }
}

template <class S, int VectorBytes, int Registers>
constexpr Kernels<S> kernels_for(Compact* compact) {
  using T = Sum<S>;
  constexpr int kLanes = VectorBytes / sizeof(T);
  constexpr Format kFormat = std::is_same_v<S, T> ? Format::kExact : Format::kRounded;
  return {multiply_by<S, VectorBytes, Registers, MultiplyAdd, kFormat>(),
          store_rows<kLanes, S>,
          transpose<kLanes, T>,
          compact,
          RowLoops<T>::kKernels,
          NormLoops<S>::kKernels};
}

template <int VectorBytes, int Registers>
constexpr SimdLevel simd_level(const char* name, Compact* compact = compact_one_by_one) {
  return {name, kernels_for<float, VectorBytes, Registers>(compact),
          kernels_for<double, VectorBytes, Registers>(compact),
          kernels_for<BFloat16, VectorBytes, Registers>(compact)};
}

}  // namespace
}  // namespace sparseconv
