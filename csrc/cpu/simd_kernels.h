// The one source of the register-blocked kernels, written on compiler vector types.
//
// Each simd_*.cpp includes simd.h, turns on its instruction set with a pragma, and then includes
// this file. Library code is thus declared before the pragma and stays at the baseline, and what is
// here has internal linkage, so the linker cannot hand wide instructions to an older processor.
#pragma once

namespace sparseconv {
namespace {

#define SC_UNROLL _Pragma("GCC unroll 16")

template <class T, int VectorBytes, int Registers>
struct Simd {
  typedef T Vector __attribute__((vector_size(VectorBytes), aligned(sizeof(T)), may_alias));
  static constexpr int kLanes = VectorBytes / sizeof(T);
  static constexpr int kMaxVectors = Registers / 8;

  // A block of sums takes the registers that a panel row, a broadcast and a product leave: 6 x 2 of
  // 16, and 6 x 4 or 8 x 3 of 32. More than eight rows would run out of address registers.
  template <int Vectors>
  static constexpr int kRows = std::min(8, (Registers - Vectors - 2) / Vectors);

  // sums[r] += sum over d of rows[r][d * step] * panel[d]. A row may be given twice with the same
  // `sums`, since all loads come before the first store: that is how a short block is filled up.
  template <int Rows, int Vectors>
  static inline __attribute__((always_inline)) void multiply_block(const T* const* rows, i64 step,
                                                                   const T* panel, i64 depth,
                                                                   T* const* sums) {
    Vector block[Rows][Vectors] = {};
    const Vector* factors = reinterpret_cast<const Vector*>(panel);
    _Pragma("GCC unroll 2") for (i64 at = 0; at != depth * step; at += step, factors += Vectors) {
      SC_UNROLL for (int r = 0; r < Rows; ++r) {
        SC_UNROLL for (int v = 0; v < Vectors; ++v) block[r][v] += factors[v] * rows[r][at];
      }
    }
    SC_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vector* sum = reinterpret_cast<const Vector*>(sums[r]);
      SC_UNROLL for (int v = 0; v < Vectors; ++v) block[r][v] += sum[v];
    }
    SC_UNROLL for (int r = 0; r < Rows; ++r) {
      Vector* sum = reinterpret_cast<Vector*>(sums[r]);
      SC_UNROLL for (int v = 0; v < Vectors; ++v) sum[v] = block[r][v];
    }
  }

  template <int Rows, int Vectors>
  static inline __attribute__((always_inline)) void pair_block(const PairProduct<T>& job,
                                                               i64 first) {
    const T* rows[Rows];
    T* sums[Rows];
    SC_UNROLL for (int r = 0; r < Rows; ++r) {
      const i64 pair = first + r < job.pairs ? first + r : first;
      rows[r] = job.input + job.sources[pair] * job.input_stride;
      sums[r] = job.sums + job.targets[pair] * job.sums_stride;
    }
    multiply_block<Rows, Vectors>(rows, 1, job.panel, job.depth, sums);
  }

  template <int Vectors = kMaxVectors>
  static void pair_product(const PairProduct<T>& shared) {
    if constexpr (Vectors > 1) {
      if (shared.vectors < Vectors) return pair_product<Vectors - 1>(shared);
    }
    constexpr int Rows = kRows<Vectors>;
    PairProduct<T> job = shared;  // A copy that stores through `sums` cannot alias.
    const i64 share = job.lookahead.lines * Rows / (job.pairs + Rows) + 1;
    i64 first = 0;
    for (; job.pairs - first > Rows / 2; first += Rows) {
      for (i64 line = 0; line < share && job.lookahead.lines > 0; ++line, --job.lookahead.lines) {
        __builtin_prefetch(job.lookahead.next, 0, 2);
        job.lookahead.next += kCacheLine;
      }
      pair_block<Rows, Vectors>(job, first);
    }
    if (first < job.pairs) pair_block<Rows / 2, Vectors>(job, first);
  }

  // Whole blocks of `Rows` channels from `first` on, then the rest in smaller blocks.
  template <int Rows, int Vectors>
  static inline __attribute__((always_inline)) void outer_blocks(const OuterProduct<T>& job,
                                                                 i64 first) {
    for (; first + Rows <= job.channels; first += Rows) {
      const T* rows[Rows];
      T* sums[Rows];
      SC_UNROLL for (int r = 0; r < Rows; ++r) {
        rows[r] = job.input + first + r;
        sums[r] = job.sums + (first + r) * job.sums_stride;
      }
      multiply_block<Rows, Vectors>(rows, job.input_stride, job.panel, job.depth, sums);
    }
    if constexpr (Rows > 1) outer_blocks<(Rows > 4 ? 4 : Rows / 2), Vectors>(job, first);
  }

  template <int Vectors = kMaxVectors>
  static void outer_product(const OuterProduct<T>& shared) {
    if constexpr (Vectors > 1) {
      if (shared.vectors < Vectors) return outer_product<Vectors - 1>(shared);
    }
    const OuterProduct<T> job = shared;
    outer_blocks<kRows<Vectors>, Vectors>(job, 0);
  }

  static void gather_rows(const RowGather<T>& shared) {
    const RowGather<T> job = shared;
    const i64 whole = job.width / kLanes * kLanes;
    for (i64 index = 0; index < job.count; ++index) {
      const T* from = job.matrix + job.rows[index] * job.matrix_stride;
      T* to = job.packed + index * job.packed_stride;
      for (i64 at = 0; at < whole; at += kLanes) {
        *reinterpret_cast<Vector*>(to + at) = *reinterpret_cast<const Vector*>(from + at);
      }
      if (whole == job.width) continue;
      *reinterpret_cast<Vector*>(to + whole) = Vector{};
      SC_UNROLL for (int lane = 0; lane < kLanes - 1; ++lane) {
        if (whole + lane == job.width) break;
        to[whole + lane] = from[whole + lane];
      }
    }
  }

  static constexpr Kernels<T> kKernels{kLanes, kMaxVectors, pair_product<>, outer_product<>,
                                       gather_rows};
};

template <int VectorBytes, int Registers>
constexpr SimdLevel simd_level(const char* name) {
  return {name, Simd<float, VectorBytes, Registers>::kKernels,
          Simd<double, VectorBytes, Registers>::kKernels};
}

}  // namespace
}  // namespace sparseconv
