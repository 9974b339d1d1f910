// A CUDA driver that does nothing, so that Triton's real launcher can run without a GPU.
#include <stdint.h>

#define SUCCEEDS(name) \
  int name() { return 0; }
// For those that give a handle or a number through their first parameter.
#define GIVES(name, type, value) \
  int name(type* result) { return *result = value, 0; }

static intptr_t functions;

GIVES(cuCtxGetCurrent, intptr_t, 1)
GIVES(cuDevicePrimaryCtxRetain, intptr_t, 1)
GIVES(cuModuleLoadData, intptr_t, 1)
GIVES(cuModuleGetFunction, intptr_t, ++functions)
GIVES(cuDeviceGet, int, 0)
GIVES(cuCtxGetDevice, int, 0)
GIVES(cuDriverGetVersion, int, 13000)
GIVES(cuDeviceGetAttribute, int, 227 * 1024)
GIVES(cuFuncGetAttribute, int, 1024)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuStreamIsCapturing)

int cuPointerGetAttribute(intptr_t* result, int attribute, intptr_t address) {
  return *result = address, 0;
}

// A test may set this, to see each launch.
void (*on_launch)(void* config, void* function, void** parameters);

int cuLaunchKernelEx(void* config, void* function, void** parameters) {
  if (on_launch) on_launch(config, function, parameters);
  return 0;
}
