#ifdef __x86_64__
#include "simd.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#include "simd_instructions.h"
#include "simd_kernels.h"

namespace sparseconv {

const SimdLevel kAvx2 = simd_level<32, 16>("avx2");
const Multiply<float> kAvx2Bytes = multiply_by<float, 32, 16, BytesInSteps>();
const Multiply<float> kAvx2Vnni = multiply_by<float, 32, 16, AvxVnni>();

}  // namespace sparseconv

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
