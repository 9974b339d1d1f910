#ifdef __x86_64__
#include "simd.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,fma")
#endif

#include "simd_kernels.h"

const sparseconv::SimdLevel sparseconv::kAvx512 = simd_level<64, 32>("avx512");

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
