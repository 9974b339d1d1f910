// Which instruction sets this processor has.
#include "simd.h"

#include "system.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace sparseconv {
namespace {

SimdLevel with(SimdLevel level, const char* name, const Multiply<float>& bytes) {
  level.name = name, level.as_int8 = &bytes;
  return level;
}

SimdLevel with(SimdLevel level, const char* name, const PairMultiplies& pairs) {
  level.name = name, level.as_bfloat16 = &pairs.rounding;
  level.bfloat16 = level.bfloat16.with(pairs.stored);
  return level;
}

#if defined(__x86_64__)

// A page of the processor's own description, or zeros if it has no such page. This is read by hand
// because `__builtin_cpu_supports` finds nothing on some processors when Zig links it.
struct Page {
  unsigned a = 0, b = 0, c = 0, d = 0;
  explicit Page(unsigned leaf, unsigned part = 0) { __get_cpuid_count(leaf, part, &a, &b, &c, &d); }
};

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// A bit for each kind of register that the system saves when it switches threads.
unsigned saved_registers() {
  unsigned low = 0, high;
  if (Page(1).c & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

void add_extensions(std::vector<SimdLevel>& levels) {
  constexpr unsigned kAvxRegisters = 0x06, kAvx512Registers = 0xe6;
  constexpr unsigned kAmx = 1 << 22 | 1 << 24 | 1 << 25;  // bfloat16, the registers, and int8
  const Page basic(1), extended(7), recent(7, 1);

  if (!has_all(saved_registers(), kAvxRegisters)) return;
  if (!has_all(basic.c, bit_AVX | bit_FMA | bit_POPCNT)) return;
  if (!has_all(extended.b, bit_AVX2 | bit_BMI)) return;
  levels.push_back(with(kAvx2, "avx2", kAvx2Bytes));
  if (recent.a & bit_AVXVNNI) levels.push_back(with(kAvx2, "avx2+vnni", kAvx2Vnni));

  if (!has_all(saved_registers(), kAvx512Registers)) return;
  if (!has_all(extended.b, bit_AVX512F | bit_AVX512BW | bit_AVX512VL)) return;
  levels.push_back(with(kAvx512, "avx512", kAvx512Bytes));
  if (!(extended.c & bit_AVX512VNNI)) return;
  levels.push_back(with(kAvx512, "avx512+vnni", kAvx512Vnni));
  if (!(recent.a & bit_AVX512BF16)) return;
  // Intel's processors take longer over this instruction than over the two that it replaces.
  const auto place = Page(0).b == signature_AMD_ebx ? levels.end() : levels.end() - 1;
  levels.insert(place, with(levels.back(), "avx512+vnni+bf16", kAvx512Bf16));
  if (!has_all(extended.d, kAmx) || !request_amx()) return;
  levels.push_back(with(with(kAvx512, "", kAmxBytes), "avx512+amx", kAmxPairs));
}

#elif defined(__aarch64__)

void add_extensions(std::vector<SimdLevel>& levels) {
  const ArmExtensions has = arm_extensions();
  if (!has.dot_product) return;
  levels.push_back(with(kBaseline, "neon+dot", kNeonDot));
  if (!has.bfloat16) return;
  const auto place = has.bfloat16_is_quicker ? levels.end() : levels.end() - 1;
  levels.insert(place, with(levels.back(), "neon+dot+bf16", kNeonBf16));
}

#else

void add_extensions(std::vector<SimdLevel>&) {}

#endif

}  // namespace

const std::vector<SimdLevel>& simd_levels() {
  static const std::vector<SimdLevel> found = [] {
    std::vector<SimdLevel> levels{kBaseline};
    add_extensions(levels);
    return levels;
  }();
  return found;
}

const SimdLevel& emulated_level() {
  static const SimdLevel level =
      with(with(kBaseline, "", kEmulatedBytes), "emulated", kEmulatedPairs);
  return level;
}

}  // namespace sparseconv
