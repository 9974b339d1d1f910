// The one source of the register-blocked kernels, written on compiler vector types.
//
// Each simd_*.cpp includes simd.h, turns on its instruction set with a pragma, and then includes
// this file. Library code is thus declared before the pragma and stays at the baseline, and what is
// here has internal linkage, so the linker cannot hand wide instructions to an older processor.
#pragma once

#include "simd_norm.h"
#include "simd_rows.h"

namespace sparseconv {
namespace {

#define SC_UNROLL _Pragma("GCC unroll 16")
#define SC_INLINE inline __attribute__((always_inline))

template <class T, int VectorBytes, int Registers>
struct Simd {
  typedef T Vector __attribute__((vector_size(VectorBytes), aligned(sizeof(T)), may_alias));
  static constexpr int kLanes = VectorBytes / sizeof(T);
  static constexpr int kMaxVectors = Registers / 8;

  // A block of sums takes the registers that a panel row, a broadcast and a product leave: 6 x 2 of
  // 16, and 6 x 4 or 8 x 3 of 32. More than eight rows would run out of address registers.
  template <int Vectors>
  static constexpr int kRows = std::min(8, (Registers - Vectors - 2) / Vectors);

  template <int Rows, int Vectors>
  static SC_INLINE void multiply_step(const T* const* rows, i64 at, const Vector* factors,
                                      Vector (&block)[Rows][Vectors]) {
    SC_UNROLL for (int r = 0; r < Rows; ++r) {
      SC_UNROLL for (int v = 0; v < Vectors; ++v) block[r][v] += factors[v] * rows[r][at];
    }
  }

  // sums[r] += sum over d of rows[r][d * step] * panel[d].
  template <int Rows, int Vectors>
  static SC_INLINE void multiply_block(const T* const* rows, i64 step, const T* panel, i64 depth,
                                       T* const* sums, Lookahead& lookahead) {
    Vector block[Rows][Vectors] = {};
    const Vector* factors = reinterpret_cast<const Vector*>(panel);
    const void* const* line = lookahead.next;
    const i64 fetching = std::min<i64>(depth, lookahead.end - line);
    i64 at = 0;
#pragma GCC unroll 2
    for (; at != fetching * step; at += step, factors += Vectors) {
      __builtin_prefetch(*line++, 0, 2);
      multiply_step(rows, at, factors, block);
    }
#pragma GCC unroll 2
    for (; at != depth * step; at += step, factors += Vectors) {
      multiply_step(rows, at, factors, block);
    }
    lookahead.next = line;

    SC_UNROLL for (int r = 0; r < Rows; ++r) {
      Vector* sum = reinterpret_cast<Vector*>(sums[r]);
      SC_UNROLL for (int v = 0; v < Vectors; ++v) sum[v] += block[r][v];
    }
  }

  // Whole blocks of `Rows` pairs from `first` on, then the rest as one shorter block.
  template <int Rows, int Vectors>
  static void pair_blocks(const PairProduct<T>& job, i64 first, Lookahead& lookahead) {
    for (; first + Rows <= job.pairs; first += Rows) {
      const T* rows[Rows];
      T* sums[Rows];
      SC_UNROLL for (int r = 0; r < Rows; ++r) {
        rows[r] = job.input + job.sources[first + r] * job.input_stride;
        sums[r] = job.sums + job.targets[first + r] * job.sums_stride;
      }
      multiply_block<Rows, Vectors>(rows, 1, job.panel, job.depth, sums, lookahead);
    }
    if constexpr (Rows > 1) {
      if (first < job.pairs) pair_blocks<Rows - 1, Vectors>(job, first, lookahead);
    }
  }

  template <int Vectors = kMaxVectors>
  static void pair_product(const PairProduct<T>& job, Lookahead& lookahead) {
    if constexpr (Vectors > 1) {
      if (job.width < Vectors * kLanes) return pair_product<Vectors - 1>(job, lookahead);
    }
    pair_blocks<kRows<Vectors>, Vectors>(job, 0, lookahead);
  }

  // Whole blocks of `Rows` channels from `first` on, then the rest in smaller blocks.
  template <int Rows, int Vectors>
  static SC_INLINE void outer_blocks(const OuterProduct<T>& job, i64 first, Lookahead& lookahead) {
    for (; first + Rows <= job.channels; first += Rows) {
      const T* rows[Rows];
      T* sums[Rows];
      SC_UNROLL for (int r = 0; r < Rows; ++r) {
        rows[r] = job.input + first + r;
        sums[r] = job.sums + (first + r) * job.sums_stride;
      }
      multiply_block<Rows, Vectors>(rows, job.input_stride, job.panel, job.depth, sums, lookahead);
    }
    if constexpr (Rows > 1) outer_blocks<(Rows > 4 ? 4 : Rows / 2), Vectors>(job, first, lookahead);
  }

  template <int Vectors = kMaxVectors>
  static void outer_product(const OuterProduct<T>& job, Lookahead& lookahead) {
    if constexpr (Vectors > 1) {
      if (job.width < Vectors * kLanes) return outer_product<Vectors - 1>(job, lookahead);
    }
    outer_blocks<kRows<Vectors>, Vectors>(job, 0, lookahead);
  }

  static void gather_rows(const RowGather<T>& shared) {
    const RowGather<T> job = shared;
    const i64 size = job.matrix.rows * job.matrix.columns, width = round_up(job.width, kLanes);
    for (i64 index = 0; index < job.count; ++index) {
      const i64 start = job.rows[index] * job.matrix.columns + job.first;
      const T* from = job.matrix.data + start;
      T* to = job.packed + index * job.packed_stride;
      if (start + width > size) {
        for (i64 at = 0; at < width; ++at) to[at] = start + at < size ? from[at] : 0;
        continue;
      }
      for (i64 at = 0; at < width; at += kLanes) {
        *reinterpret_cast<Vector*>(to + at) = *reinterpret_cast<const Vector*>(from + at);
      }
    }
  }

  // Finishes `Bytes` of a row at a time, and what is left over in narrower vectors.
  template <int Bytes = VectorBytes>
  static SC_INLINE void store_row(const Epilogue<T>& epilogue, const T* residual, T* sums,
                                  T* output, i64 at, i64 width) {
    typedef T Part __attribute__((vector_size(Bytes), aligned(sizeof(T)), may_alias));
    for (constexpr i64 lanes = Bytes / sizeof(T); at + lanes <= width; at += lanes) {
      Part value = *reinterpret_cast<const Part*>(sums + at);
      if (epilogue.scale) value *= *reinterpret_cast<const Part*>(epilogue.scale + at);
      if (epilogue.bias) value += *reinterpret_cast<const Part*>(epilogue.bias + at);
      if (residual) value += *reinterpret_cast<const Part*>(residual + at);
      if (epilogue.slope == 0) {
        value = value < 0 ? Part{} : value;
      } else if (epilogue.slope != 1) {
        value = value < 0 ? value * epilogue.slope : value;
      }
      *reinterpret_cast<Part*>(output + at) = value;
    }
    if constexpr (Bytes > sizeof(T)) {
      if (at < width) store_row<Bytes / 2>(epilogue, residual, sums, output, at, width);
    }
  }

  static void store_rows(const RowStore<T>& shared) {
    const RowStore<T> job = shared;
    const T* const residual = job.epilogue.residual;
    for (i64 row = 0; row < job.count; ++row) {
      const i64 start = job.places[row] * job.output_stride;
      const i64 later = job.places[row + 8 < job.count ? row + 8 : row] * job.output_stride;
      T* const sums = job.sums + row * job.sums_stride;
      store_row(job.epilogue, residual ? residual + start : nullptr, sums, job.output + start, 0,
                job.width);
      for (i64 at = 0; at < job.width; at += kLanes) {
        __builtin_prefetch(job.output + later + at, 1, 2);
        if (residual) __builtin_prefetch(residual + later + at, 0, 2);
        *reinterpret_cast<Vector*>(sums + at) = Vector{};
      }
    }
  }

  static constexpr Kernels<T> kernels(Compact* compact) {
    return {kLanes,     kMaxVectors, pair_product<>,        outer_product<>,       gather_rows,
            store_rows, compact,     RowLoops<T>::kKernels, NormLoops<T>::kKernels};
  }
};

template <int VectorBytes, int Registers>
constexpr SimdLevel simd_level(const char* name, Compact* compact = compact_one_by_one) {
  return {name, Simd<float, VectorBytes, Registers>::kernels(compact),
          Simd<double, VectorBytes, Registers>::kernels(compact)};
}

}  // namespace
}  // namespace sparseconv
