// Lets a host compiler build csrc/cuda as it is, through the branches that NVRTC takes.
#pragma once

#include <cstddef>
#include <utility>

#define __CUDACC__
#define __global__
#define __device__
#define __forceinline__ inline

inline thread_local struct {
  unsigned x;
} blockIdx, blockDim, threadIdx;

inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int atomicAdd(int* at, int value) { return __sync_fetch_and_add(at, value); }
inline int atomicCAS(int* at, int old, int value) {
  return __sync_val_compare_and_swap(at, old, value);
}
inline void atomicOr(unsigned long long* at, unsigned long long bits) {
  __sync_fetch_and_or(at, bits);
}
inline void atomicMin(int* at, int value) {
  for (int seen = atomicAdd(at, 0); seen > value;) seen = atomicCAS(at, seen, value);
}
inline void atomicMax(int* at, int value) {
  for (int seen = atomicAdd(at, 0); seen < value;) seen = atomicCAS(at, seen, value);
}

// Reads each parameter through its pointer, as the driver does.
template <class... Parameter, std::size_t... Index>
void unpack(void (*kernel)(Parameter...), void** parameters, std::index_sequence<Index...>) {
  static_assert(((alignof(Parameter) == 8) && ...), "the launcher passes only 8-byte values");
  kernel(*static_cast<Parameter*>(parameters[Index])...);
}

template <class... Parameter>
void call(void (*kernel)(Parameter...), void** parameters) {
  unpack(kernel, parameters, std::index_sequence_for<Parameter...>{});
}

#define ONE_THREAD_OF(kernel)                                                                     \
  extern "C" void thread_of_##kernel(void** parameters, unsigned thread, unsigned block_size) {   \
    blockIdx.x = thread / block_size, blockDim.x = block_size, threadIdx.x = thread % block_size; \
    call(kernel, parameters);                                                                     \
  }
