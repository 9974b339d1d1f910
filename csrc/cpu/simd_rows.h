// The kernels that work channel by channel, as plain loops for the compiler to vectorise. Included
// under an instruction set's pragma, as simd_kernels.h is.
#pragma once

#ifdef __clang__
#define SC_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define SC_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace sparseconv {
namespace {

template <class T>
struct RowLoops {
  static void add_scaled(const PairRows<T> job, const T* factors) {
    const i64 channels = job.input.columns;
    for (i64 pair = 0; pair < job.pairs; ++pair) {
      const T* from = job.input[job.sources[pair]];
      T* to = job.output + job.targets[pair] * channels;
      SC_INDEPENDENT for (i64 c = 0; c < channels; ++c) to[c] += factors[c] * from[c];
    }
  }

  static void add_shares(const PairRows<T> job, const T* shares, const i32* columns) {
    const i64 channels = job.input.columns;
    for (i64 pair = 0; pair < job.pairs; ++pair) {
      const T *from = job.input[job.sources[pair]], share = shares[columns[pair]];
      T* to = job.output + job.targets[pair] * channels;
      SC_INDEPENDENT for (i64 c = 0; c < channels; ++c) to[c] += share * from[c];
    }
  }

  static void add_products(const PairRows<T> job, const T* others) {
    const i64 channels = job.input.columns;
    T* const to = job.output;
    for (i64 pair = 0; pair < job.pairs; ++pair) {
      const T *from = job.input[job.sources[pair]], *other = others + job.targets[pair] * channels;
      SC_INDEPENDENT for (i64 c = 0; c < channels; ++c) to[c] += other[c] * from[c];
    }
  }

  static void keep_greater(const PairRows<T> job, i32* winners) {
    const i64 channels = job.input.columns;
    for (i64 pair = 0; pair < job.pairs; ++pair) {
      const i32 source = job.sources[pair];
      const T* from = job.input[source];
      T* best = job.output + job.targets[pair] * channels;
      i32* winner = winners + job.targets[pair] * channels;
      SC_INDEPENDENT for (i64 c = 0; c < channels; ++c) {
        const T value = from[c], held = best[c];
        const i32 holder = winner[c];
        const bool wins = (holder == kNoRow) | (!(value <= held) & (held == held));
        best[c] = wins ? value : held;
        winner[c] = holder ^ ((holder ^ source) & -i32{wins});
      }
    }
  }

  static void add_won(const PairRows<T> job, const i32* winners) {
    const i64 channels = job.input.columns;
    for (i64 pair = 0; pair < job.pairs; ++pair) {
      const i32 target = job.targets[pair], *winner = winners + job.sources[pair] * channels;
      const T* from = job.input[job.sources[pair]];
      T* to = job.output + target * channels;
      SC_INDEPENDENT for (i64 c = 0; c < channels; ++c) {
        const T value = from[c];
        to[c] += winner[c] == target ? value : T{0};
      }
    }
  }

  static constexpr RowKernels<T> kKernels{add_scaled, add_shares, add_products, keep_greater,
                                          add_won};
};

}  // namespace
}  // namespace sparseconv
