// Which instruction sets this processor has.
#include "simd.h"

#if defined(__x86_64__)
#include <cpuid.h>
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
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
#ifdef __linux__
  constexpr unsigned kAmx = 1 << 22 | 1 << 24 | 1 << 25;      // bfloat16, the registers, and int8
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // Older headers lack all these.
  unsigned features = 0, unused;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  return (features & kAmx) == kAmx && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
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

#elif defined(__aarch64__) && defined(__linux__)

void add_extensions(std::vector<SimdLevel>& levels) {
  constexpr unsigned long kDotProduct = 1 << 20, kBf16 = 1 << 14;  // Older headers lack these.
  if (!(getauxval(AT_HWCAP) & kDotProduct)) return;
  levels.push_back(with(kBaseline, "neon+dot", kNeonDot));
  if (getauxval(AT_HWCAP2) & kBf16)
    levels.push_back(with(levels.back(), "neon+dot+bf16", kNeonBf16));
}

#elif defined(__aarch64__) && defined(__APPLE__)

bool has(const char* feature) {
  int present = 0;
  std::size_t size = sizeof(present);
  return sysctlbyname(feature, &present, &size, nullptr, 0) == 0 && present;
}

void add_extensions(std::vector<SimdLevel>& levels) {
  if (!has("hw.optional.arm.FEAT_DotProd")) return;
  levels.push_back(with(kBaseline, "neon+dot", kNeonDot));
  if (!has("hw.optional.arm.FEAT_BF16")) return;
  // It is not known to be quicker there, so it is not the default.
  levels.insert(levels.end() - 1, with(levels.back(), "neon+dot+bf16", kNeonBf16));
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
