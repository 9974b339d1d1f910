// What every processor of the architecture has: NEON on 64-bit Arm, SSE2 on x86-64.
#include "simd.h"

#include "simd_kernels.h"

#ifdef __aarch64__
const sparseconv::SimdLevel sparseconv::kBaseline = simd_level<16, 32>("neon");
#else
const sparseconv::SimdLevel sparseconv::kBaseline = simd_level<16, 16>("baseline");
#endif
