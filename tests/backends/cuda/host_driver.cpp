// An emulation of the CUDA driver, which the real cuda.bindings loads and calls.
// A module is the path of a host library, and a launch runs its threads in shuffled order.
// It refuses what the driver's manual says that the driver refuses.
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <thread>
#include <vector>

namespace {

enum Result {
  kSuccess = 0,
  kInvalidValue = 1,
  kNotInitialized = 3,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kInvalidHandle = 400,
  kNotFound = 500,
};

struct Module {
  void *context, *library;
};

struct Function {
  void* context;
  void (*thread)(void** parameters, unsigned thread, unsigned block_size);
};

bool initialized;
char primary_contexts[8];  // The first is for device -1, the number that torch gives the CPU.
thread_local std::vector<void*> contexts;
thread_local int pushes;

Result init(unsigned flags) { return (initialized = flags == 0) ? kSuccess : kInvalidValue; }

Result get_version(int* version) { return *version = 13000, kSuccess; }

Result get_device(int* device, int ordinal) {
  return *device = ordinal, initialized ? kSuccess : kNotInitialized;
}

Result retain(void** context, int device) {
  return *context = primary_contexts + 1 + device, kSuccess;
}

Result get_context(void** context) {
  *context = contexts.empty() ? nullptr : contexts.back();
  return initialized ? kSuccess : kNotInitialized;
}

Result push(void* context) { return ++pushes, contexts.push_back(context), kSuccess; }

Result pop(void** context) {
  if (contexts.empty()) return kInvalidContext;
  return *context = contexts.back(), contexts.pop_back(), kSuccess;
}

Result load(Module** module, const char* image) {
  if (contexts.empty()) return kInvalidContext;
  *module = new Module{contexts.back(), dlopen(image, RTLD_NOW)};
  return (*module)->library ? kSuccess : kInvalidImage;
}

Result get_function(Function** function, Module* module, const char* name) {
  void* found = dlsym(module->library, ("thread_of_" + std::string(name)).c_str());
  *function = new Function{module->context, reinterpret_cast<decltype(Function::thread)>(found)};
  return found ? kSuccess : kNotFound;
}

}  // namespace

extern "C" {
// For the tests to read and set.
void* last_stream;
int forced_result;
int context_depth() { return contexts.size(); }
int context_pushes() { return pushes; }
}

namespace {

Result launch(Function* function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned size,
              unsigned block_y, unsigned block_z, unsigned shared, void* stream, void** parameters,
              void** extra) {
  if (forced_result) return Result(forced_result);
  if (contexts.empty()) return kInvalidContext;
  if (contexts.back() != function->context) return kInvalidHandle;
  if (blocks == 0 || size == 0 || size > 1024 || grid_y * grid_z * block_y * block_z != 1 ||
      shared || extra) {
    return kInvalidValue;
  }
  last_stream = stream;
  std::vector<unsigned> order(blocks * size);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), std::minstd_rand(std::random_device()()));
  std::vector<std::thread> workers;
  for (std::size_t first = 0; first < 4; ++first) {
    workers.emplace_back([&, first] {
      for (auto at = first; at < order.size(); at += 4)
        function->thread(parameters, order[at], size);
    });
  }
  for (auto& worker : workers) worker.join();
  return kSuccess;
}

}  // namespace

extern "C" Result cuGetProcAddress_v2(const char* name, void** address, int, unsigned long, int*) {
  static const std::map<std::string, void*> functions = {
      {"cuInit", (void*)init},
      {"cuDriverGetVersion", (void*)get_version},
      {"cuDeviceGet", (void*)get_device},
      {"cuDevicePrimaryCtxRetain", (void*)retain},
      {"cuCtxGetCurrent", (void*)get_context},
      {"cuCtxPushCurrent", (void*)push},
      {"cuCtxPopCurrent", (void*)pop},
      {"cuModuleLoadData", (void*)load},
      {"cuModuleGetFunction", (void*)get_function},
      {"cuLaunchKernel", (void*)launch},
  };
  *address = functions.count(name) ? functions.at(name) : nullptr;
  return kSuccess;
}
