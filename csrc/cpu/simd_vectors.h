// Compiler vector types, and moving numbers in and out of them.
//
// Each simd_*.cpp includes simd.h, turns on its instruction set with a pragma, and then includes
// simd_*.h. Library code is thus declared before the pragma and stays at the baseline, and what is
// here has internal linkage, so the linker cannot hand wide instructions to an older processor.
#pragma once

namespace sparseconv {
namespace {

#define SC_UNROLL _Pragma("GCC unroll 16")
#define SC_INLINE inline __attribute__((always_inline))

template <class T, int Lanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Lanes * sizeof(T)), aligned(1), may_alias));
};

template <class T, int Lanes>
using Vector = typename VectorOf<T, Lanes>::Type;

template <int Lanes>
using EachLane = std::make_integer_sequence<int, Lanes>;

// The lanes First, First + Step and so on.
template <int First, int Step, class V, int... Lane>
SC_INLINE auto pick(V values, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(values, values, (First + Step * Lane)...);
}

// The lanes of two vectors in turn, from lane `First` of each.
template <int First, class V, int... Lane>
SC_INLINE V zip(V one, V other, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(one, other, (First + Lane / 2 + Lane % 2 * sizeof...(Lane))...);
}

// The low bits of each word.
template <class Narrow, int Lanes>
SC_INLINE Vector<Narrow, Lanes> truncated(Vector<u32, Lanes> words) {
  if constexpr (Lanes == 16 || Lanes == 1) {  // Only AVX-512 has one instruction for it.
    // GCC would take four bytes to one a lane at a time.
    const auto halves = __builtin_convertvector(words, Vector<std::uint16_t, Lanes>);
    return __builtin_convertvector(halves, Vector<Narrow, Lanes>);
  } else {
    constexpr int kParts = sizeof(u32) / sizeof(Narrow);
    return pick<0, kParts>(Vector<Narrow, Lanes * kParts>(words), EachLane<Lanes>{});
  }
}

// The nearest bfloat16 in each word's upper half, as `BFloat16` rounds. The lower half is zero.
template <int Lanes>
SC_INLINE Vector<u32, Lanes> rounded(Vector<float, Lanes> values) {
  using Bits = Vector<u32, Lanes>;
  const Bits words = Bits(values);
  return values == values ? (words + 0x7fff + (words >> 16 & 1)) & 0xffff0000 : Bits{} + 0x7fc00000;
}

template <int Lanes, class S>
SC_INLINE Vector<Sum<S>, Lanes> load(const S* from) {
  if constexpr (!std::is_same_v<S, BFloat16>) {
    return *reinterpret_cast<const Vector<S, Lanes>*>(from);
  } else {
    const auto halves = load<Lanes>(&from->bits);
    return Vector<float, Lanes>(__builtin_convertvector(halves, Vector<u32, Lanes>) << 16);
  }
}

template <int Lanes, class S>
SC_INLINE void store(S* to, Vector<Sum<S>, Lanes> values) {
  if constexpr (!std::is_same_v<S, BFloat16>) {
    *reinterpret_cast<Vector<S, Lanes>*>(to) = values;
  } else {
    store<Lanes>(&to->bits, truncated<std::uint16_t, Lanes>(rounded<Lanes>(values) >> 16));
  }
}

// Converts numbers from `at` up to `count`: `Lanes` at a time, and the rest in narrower vectors.
template <int Lanes, class From, class To>
SC_INLINE void convert(const From* from, To* to, i64 count, i64 at = 0) {
  for (; at + Lanes <= count; at += Lanes) store<Lanes>(to + at, load<Lanes>(from + at));
  if constexpr (Lanes > 1) {
    if (at < count) convert<Lanes / 2>(from, to, count, at);
  }
}

// Zipping the upper half of a square's rows with the lower, log2(Side) times over, transposes it.
// Rows from `height` on are taken as zeros.
template <int Side, class T>
SC_INLINE void transpose_square(const T* from, i64 from_stride, T* to, i64 to_stride,
                                i64 height = Side) {
  Vector<T, Side> rows[Side], zipped[Side];
  SC_UNROLL for (int r = 0; r < Side; ++r) {
    rows[r] = r < height ? load<Side>(from + r * from_stride) : Vector<T, Side>{};
  }
  SC_UNROLL for (int round = 0; round < __builtin_ctz(Side); ++round) {
    SC_UNROLL for (int r = 0; r < Side / 2; ++r) {
      zipped[2 * r] = zip<0>(rows[r], rows[r + Side / 2], EachLane<Side>{});
      zipped[2 * r + 1] = zip<Side / 2>(rows[r], rows[r + Side / 2], EachLane<Side>{});
    }
    SC_UNROLL for (int r = 0; r < Side; ++r) rows[r] = zipped[r];
  }
  SC_UNROLL for (int r = 0; r < Side; ++r) store<Side>(to + r * to_stride, rows[r]);
}

template <int Lanes>
SC_INLINE u32 greatest(Vector<u32, Lanes> words) {
  if constexpr (Lanes == 2) {
    return words[0] > words[1] ? words[0] : words[1];
  } else {
    const auto low = pick<0, 1>(words, EachLane<Lanes / 2>{});
    const auto high = pick<Lanes / 2, 1>(words, EachLane<Lanes / 2>{});
    return greatest<Lanes / 2>(low > high ? low : high);
  }
}

}  // namespace
}  // namespace sparseconv
