// What every processor of the architecture has: NEON on 64-bit Arm, SSE2 on x86-64.
#include "simd.h"

#include "simd_instructions.h"
#include "simd_kernels.h"

namespace sparseconv {

i64 compact_one_by_one(const i32* entries, i64 begin, i64 end, u32 limit, i32* kept,
                       i32* positions) {
  i64 count = 0;
  SC_UNROLL for (i64 position = begin; position < end; ++position) {
    const i32 entry = kept[count] = entries[position];
    positions[count] = position;
    count += static_cast<u32>(entry) < limit;
  }
  return count;
}

#ifdef __aarch64__
// The larger Arm cores do four multiply-adds in a cycle, but only three loads.
const SimdLevel kBaseline = simd_level<16, 32>("neon", 4.0 / 3);
#else
const SimdLevel kBaseline = simd_level<16, 16>("baseline", 1);
#endif

const Multiply<float> kEmulatedBytes = multiply_by<float, 16, 16, Emulated<Format::kBytes>>();
const PairMultiplies kEmulatedPairs = pair_multiplies<16, 16, Emulated<Format::kPairs>>();

}  // namespace sparseconv
