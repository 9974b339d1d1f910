#ifdef __x86_64__
#include "simd.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#include "simd_kernels.h"

const sparseconv::SimdLevel sparseconv::kAvx2 = simd_level<32, 16>("avx2");

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
