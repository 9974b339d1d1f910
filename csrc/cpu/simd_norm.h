// The loops of batch normalisation. Included under an instruction set's pragma, as simd_rows.h is.
#pragma once

#include "simd_rows.h"

namespace sparseconv {
namespace {

// Runs the statement that follows for each element `at` of a block, in column `c` of its line.
#define SC_EACH_ELEMENT(job)                                           \
  for (i64 line = 0, n; (n = job.count - line) > 0; line += job.width) \
  SC_INDEPENDENT for (i64 c = 0, at = line, end = n < job.width ? n : job.width; c < end; ++c, ++at)

template <class T>
struct NormLoops {
  static void add_moments(const NormBlock<T> job, T* sums, T* squares) {
    SC_EACH_ELEMENT(job) {
      const T centred = job.input[at] - job.mean[c];
      sums[c] += centred, squares[c] += centred * centred;
    }
  }

  template <bool Adds = false>
  static void apply(const NormBlock<T> job, const T* residual, T* output) {
    if constexpr (!Adds) {
      if (residual) return apply<true>(job, residual, output);
    }
    const T floor = job.relu ? 0 : -__builtin_inf();
    SC_EACH_ELEMENT(job) {
      T value = (job.input[at] - job.mean[c]) * job.scale[c] + job.bias[c];
      if constexpr (Adds) value += residual[at];
      output[at] = value < floor ? floor : value;
    }
  }

  template <bool Given = false>
  static void mask_gradient(const NormBlock<T> job, const T* output, const T* grad, T* masked,
                            T* sums, T* products) {
    if constexpr (!Given) {
      if (output) return mask_gradient<true>(job, output, grad, masked, sums, products);
    }
    const T floor = job.relu ? 0 : __builtin_nan("");  // Nothing is at or below NaN.
    SC_EACH_ELEMENT(job) {
      const T centred = job.input[at] - job.mean[c], incoming = grad[at];
      const T value = Given ? output[at] : centred * job.scale[c] + job.bias[c];
      const T kept = masked[at] = value <= floor ? 0 : incoming;
      sums[c] += kept, products[c] += kept * centred;
    }
  }

  static void finish_gradient(const NormBlock<T> job, const T* level, const T* slope,
                              const T* masked, T* result) {
    SC_EACH_ELEMENT(job) {
      result[at] =
          (masked[at] - level[c] - (job.input[at] - job.mean[c]) * slope[c]) * job.scale[c];
    }
  }

  static constexpr NormKernels<T> kKernels{add_moments, apply<>, mask_gradient<>, finish_gradient};
};

}  // namespace
}  // namespace sparseconv
