// The instructions that multiply narrow numbers, and a portable emulation of each format. See
// simd_multiply.h for what their members mean.
//
// They are written in assembly, so that the compiler need not know of them and cannot use them
// anywhere else. `simd_levels` offers each only on a processor that has it.
#pragma once

#include "simd_multiply.h"

namespace sparseconv {
namespace {

// One instruction that adds to operand 0 the products of the row's word, 1, and the weights, 2.
#define SC_INSTRUCTION(Class, name, format, text, registers)                              \
  struct Class {                                                                          \
    static constexpr const char* kName = name;                                            \
    static constexpr Format kFormat = Format::format;                                     \
    static constexpr int kSpare = 2;                                                      \
                                                                                          \
    template <class V>                                                                    \
    static SC_INLINE V add(V sums, V weights, const float* word) {                        \
      asm(text : "+" registers(sums) : registers(repeated<V>(word)), registers(weights)); \
      return sums;                                                                        \
    }                                                                                     \
  }

#ifdef __x86_64__
SC_INSTRUCTION(Avx512Bf16, "AVX-512 BF16", kPairs, "vdpbf16ps %2, %1, %0", "v");
SC_INSTRUCTION(Avx512Vnni, "AVX-512 VNNI", kBytes, "vpdpbusd %2, %1, %0", "v");
SC_INSTRUCTION(AvxVnni, "AVX-VNNI", kBytes, "%{vex%} vpdpbusd %2, %1, %0", "x");

// `vpdpbusd` in three steps. The first adds two products in 16 bits, and would saturate had the
// weights not been scaled so that no such two add up to more than 128.
struct BytesInSteps {
  static constexpr const char* kName = "byte products in three steps";
  static constexpr Format kFormat = Format::kBytes;
  static constexpr int kSpare = 3;

  template <class V>
  static SC_INLINE V add(V sums, V weights, const float* word) {
    const V ones = V(Vector<std::int16_t, sizeof(V) / 2>{} + 1);
    V products;
    asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sums), "=&v"(products)
        : "v"(repeated<V>(word)), "v"(weights), "v"(ones));
    return sums;
  }
};
#endif

#ifdef __aarch64__
SC_INSTRUCTION(NeonBf16, "NEON BF16", kPairs, "bfdot %0.4s, %1.8h, %2.8h", "w");
SC_INSTRUCTION(NeonDot, "NEON dot product", kSignedBytes, "sdot %0.4s, %1.16b, %2.16b", "w");
#endif

// What a format's instructions compute, a lane at a time.
template <Format Kind, int Spare = 2>
struct Emulated {
  static constexpr const char* kName = "emulated";
  static constexpr Format kFormat = Kind;
  static constexpr int kSpare = Spare;

  template <class V>
  static __attribute__((noinline)) V add(V sums, V weights, const float* word) {
    for (unsigned lane = 0; lane < sizeof(V) / sizeof(float); ++lane) {
      sums[lane] = add_word(sums[lane], weights[lane], *word);
    }
    return sums;
  }

  static float add_word(float sum, float weights, float word) {
    if constexpr (Kind == Format::kPairs) {
      const auto* one = reinterpret_cast<const BFloat16*>(&word);
      const auto* other = reinterpret_cast<const BFloat16*>(&weights);
      return sum + one[1] * other[1] + one[0] * other[0];
    } else {
      using Byte = std::conditional_t<Kind == Format::kBytes, std::uint8_t, std::int8_t>;
      const auto* one = reinterpret_cast<const Byte*>(&word);
      const auto* other = reinterpret_cast<const std::int8_t*>(&weights);
      u32 total = __builtin_bit_cast(u32, sum);
      for (int at = 0; at < 4; ++at) total += one[at] * other[at];
      return __builtin_bit_cast(float, total);
    }
  }
};

}  // namespace
}  // namespace sparseconv
