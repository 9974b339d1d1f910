// The register-blocked kernels of one instruction set, and the choice between sets.
//
// A panel is a strip of a matrix, a few vectors wide, stored row after row without gaps.
#pragma once

#include <string>
#include <vector>

#include "matrix.h"
#include "memory.h"
#include "parallel.h"

namespace sparseconv {

// Cache lines that the next step will need. A kernel asks for them one at a time between its
// multiplications, which hides their latency; asked for in a burst, they would stall the core.
class Lookahead {
 public:
  static constexpr i64 kCapacity = 4096;  // Lines past this are not asked for.

  const void* const* next = lines_;
  const void** end = lines_;

  void clear() { next = end = lines_; }

  template <class T>
  void add(const T* start, i64 count) {
    const i64 lines =
        std::min<i64>(divide_up(count * sizeof(T), kCacheLine), lines_ + kCapacity - end);
    const char* const first = reinterpret_cast<const char*>(start);
    const void** const to = end;
    for (i64 line = 0; line < lines; ++line) to[line] = first + line * kCacheLine;
    end = to + lines;
  }

 private:
  const void* lines_[kCapacity];
};

// For each pair p: sums[targets[p]] += input[sources[p]][0:depth] @ panel. Targets are distinct.
template <class T>
struct PairProduct {
  const T* input;
  i64 input_stride;
  const i32* sources;
  const i32* targets;
  i64 pairs;
  const T* panel;  // [depth, width]
  i64 depth;
  i64 width;
  T* sums;
  i64 sums_stride;
};

// sums[0:channels] += input[0:depth, 0:channels].T @ panel
template <class T>
struct OuterProduct {
  const T* input;
  i64 input_stride;
  i64 channels;
  const T* panel;  // [depth, width]
  i64 depth;
  i64 width;
  T* sums;
  i64 sums_stride;
};

// packed[p][0:width] = matrix[rows[p]][first:first + width], copied in whole vectors. What lies
// past the end of a row comes along, and only ever reaches sums that are thrown away.
template <class T>
struct RowGather {
  Matrix<const T> matrix;
  const i32* rows;
  i64 count;
  i64 first, width;
  T* packed;
  i64 packed_stride;
};

// What becomes of a finished sum: it is multiplied by `scale`, `bias` and `residual` are added, and
// what is then negative is multiplied by `slope`. Each of the pointers may be null.
template <class T>
struct Epilogue {
  const T* bias;
  const T* residual;  // laid out as the output is
  T slope;
  const T* scale = nullptr;
};

// output[places[r]][0:width] = epilogue(sums[r][0:width]), and the sums go back to zero.
template <class T>
struct RowStore {
  T* sums;
  i64 sums_stride;
  const i32* places;
  i64 count;
  i64 width;
  Epilogue<T> epilogue;
  T* output;
  i64 output_stride;
};

// Lists the entries in [begin, end) that are below `limit`, and their positions. Returns how many.
// Each list needs room for every entry and kCompactSlack more.
using Compact = i64(const i32* entries, i64 begin, i64 end, u32 limit, i32* kept, i32* positions);
constexpr i64 kCompactSlack = 16;
Compact compact_one_by_one;

// Pairs of an input row `s` and an output row `t`, both `input.columns` wide.
template <class T>
struct PairRows {
  const i32* sources;
  const i32* targets;
  i64 pairs;
  Matrix<const T> input;
  T* output;
};

template <class T>
struct RowKernels {
  void (*add_scaled)(PairRows<T>, const T* factors);  // output[t] += factors * input[s]
  // output[t] += shares[columns[pair]] * input[s]
  void (*add_shares)(PairRows<T>, const T* shares, const i32* columns);
  void (*add_products)(PairRows<T>, const T* others);  // output[0] += others[t] * input[s]
  // Where input[s] beats output[t], or winners[t] is kNoRow, they become input[s] and s.
  void (*keep_greater)(PairRows<T>, i32* winners);
  void (*add_won)(PairRows<T>, const i32* winners);  // output[t] += input[s] where winners[s] is t
};

// `count` numbers in lines of `width`, and lines of what normalises them.
template <class T>
struct NormBlock {
  const T* input;
  i64 count, width;
  const T *mean, *scale = nullptr, *bias = nullptr;
  bool relu = false;
};

template <class T>
struct NormKernels {
  void (*add_moments)(NormBlock<T>, T* sums, T* squares);  // of input - mean
  void (*apply)(NormBlock<T>, const T* residual, T* output);
  // Both take the gradient as zero where the ReLU gave zero. This sums it and its product with
  // input - mean. Given the `output`, it asks that where, and writes what is left to `kept`.
  void (*sum_gradient)(NormBlock<T>, const T* output, const T* grad, T* kept, T* sums, T* products);
  // result = (grad - level - (input - mean) * slope) * scale
  void (*finish_gradient)(NormBlock<T>, const T* level, const T* slope, const T* grad, T* result);
};

template <class T>
struct Kernels {
  int lanes;        // numbers in a vector
  int max_vectors;  // vectors across the widest panel
  void (*pair_product)(const PairProduct<T>&, Lookahead&);
  void (*outer_product)(const OuterProduct<T>&, Lookahead&);
  void (*gather_rows)(const RowGather<T>&);
  void (*store_rows)(const RowStore<T>&);
  Compact* compact;
  RowKernels<T> rows;
  NormKernels<T> norm;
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
