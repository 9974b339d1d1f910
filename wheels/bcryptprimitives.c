// The one function of this Windows library that Rust's programs need. Wine 8 lacks it.
#include <windows.h>

BOOLEAN WINAPI SystemFunction036(void* data, ULONG size);  // RtlGenRandom, by its exported name

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE* data, SIZE_T size) {
  return SystemFunction036(data, (ULONG)size);
}
