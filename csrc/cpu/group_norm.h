// Group normalisation: each sample's groups of channels, over that sample's rows, which may lie
// anywhere. A sample's result depends on neither the other samples nor the number of threads.
#pragma once

#include "simd.h"

namespace sparseconv {

template <class T>
struct GroupNorm {
  const i64* samples;      // each row's, below `count`
  i64 count, groups;       // The groups divide the channels.
  const T *weight, *bias;  // [channels]
  double eps;
};

// `statistics` is [samples, groups, 2]. It gets each mean, and each inverse standard deviation.
template <class S, class T>
void group_norm(Matrix<const S> input, GroupNorm<T> norm, S* output, T* statistics,
                const Kernels<S>& kernels, int threads);

template <class S, class T>
void group_norm_gradient(Matrix<const S> input, GroupNorm<T> norm, const T* statistics,
                         const S* grad, S* grad_input, T* grad_weight, T* grad_bias,
                         const Kernels<S>& kernels, int threads);

}  // namespace sparseconv
