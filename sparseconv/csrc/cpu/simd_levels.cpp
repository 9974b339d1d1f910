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

// Whether the processor has the matrix unit, and the system lets this process use it.
bool may_use_amx() {
  constexpr unsigned kAmx = 1 << 22 | 1 << 24 | 1 << 25;  // bfloat16, the registers, and int8
  unsigned features = 0, unused;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  return (features & kAmx) == kAmx && request_amx();
}

void add_extensions(std::vector<SimdLevel>& levels) {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
  unsigned recent = 0, unused;
  __get_cpuid_count(7, 1, &recent, &unused, &unused, &unused);
  levels.push_back(with(kAvx2, "avx2", kAvx2Bytes));
  if (recent & bit_AVXVNNI) levels.push_back(with(kAvx2, "avx2+vnni", kAvx2Vnni));

  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vl")) return;
  levels.push_back(with(kAvx512, "avx512", kAvx512Bytes));
  if (!__builtin_cpu_supports("avx512vnni")) return;
  levels.push_back(with(kAvx512, "avx512+vnni", kAvx512Vnni));
  if (!(recent & bit_AVX512BF16)) return;
  // Intel's processors take longer over this instruction than over the two that it replaces.
  const auto place = __builtin_cpu_is("amd") ? levels.end() : levels.end() - 1;
  levels.insert(place, with(levels.back(), "avx512+vnni+bf16", kAvx512Bf16));
  if (may_use_amx()) levels.push_back(with(with(kAvx512, "", kAmxBytes), "avx512+amx", kAmxPairs));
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

const SimdLevel& stand_in_level() {
  static const SimdLevel level =
      with(with(kBaseline, "", kStandInBytes), "stand-in", kStandInPairs);
  return level;
}

}  // namespace sparseconv
