// The register-blocked kernels of one instruction set, and the choice between sets.
//
// A panel is a strip of a matrix, a few vectors wide, stored row after row without gaps.
#pragma once

#include <string>
#include <vector>

#include "parallel.h"

namespace sparseconv {

// Memory to fetch towards the cache, a little at a time, while a kernel multiplies.
struct Lookahead {
  const char* next = nullptr;
  i64 lines = 0;
};

// For each pair p: sums[targets[p]] += input[sources[p]][0:depth] @ panel. Targets are distinct.
template <class T>
struct PairProduct {
  const T* input;
  i64 input_stride;
  const i32* sources;
  const i32* targets;
  i64 pairs;
  const T* panel;  // [depth, vectors * lanes]
  i64 depth;
  int vectors;
  T* sums;
  i64 sums_stride;
  Lookahead lookahead;
};

// sums[0:channels] += input[0:depth, 0:channels].T @ panel
template <class T>
struct OuterProduct {
  const T* input;
  i64 input_stride;
  i64 channels;
  const T* panel;  // [depth, vectors * lanes]
  i64 depth;
  int vectors;
  T* sums;
  i64 sums_stride;
};

// packed[p][0:width] = matrix[rows[p]][0:width], padded with zeros to whole vectors.
template <class T>
struct RowGather {
  const T* matrix;
  i64 matrix_stride;
  const i32* rows;
  i64 count;
  i64 width;
  T* packed;
  i64 packed_stride;
};

template <class T>
struct Kernels {
  int lanes;        // numbers in a vector
  int max_vectors;  // vectors across the widest panel
  void (*pair_product)(const PairProduct<T>&);
  void (*outer_product)(const OuterProduct<T>&);
  void (*gather_rows)(const RowGather<T>&);
};

struct SimdLevel {
  const char* name;
  Kernels<float> float32;
  Kernels<double> float64;

  const Kernels<float>& on(float) const { return float32; }
  const Kernels<double>& on(double) const { return float64; }
};

extern const SimdLevel kBaseline, kAvx2, kAvx512;

// The levels that this processor can run, slowest first.
inline std::vector<const SimdLevel*> simd_levels() {
  std::vector<const SimdLevel*> levels{&kBaseline};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    levels.push_back(&kAvx2);
    if (__builtin_cpu_supports("avx512f")) levels.push_back(&kAvx512);
  }
#endif
  return levels;
}

}  // namespace sparseconv
