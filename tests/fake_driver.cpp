// A libcuda.so.1 with one sm_90 card, for testing what we ask a driver and make of its answers.
// The environment sets its CUDA version, its largest cluster, and whether a launch does anything.
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <string>

#include <cuda.h>

#undef cuGetProcAddress
static int setting(const char* name) { return atoi(getenv(name)); }
static int non_portable;
static thread_local int contexts;
static const CUresult ok = CUDA_SUCCESS;

extern "C" {
CUresult cuInit(unsigned) { return ok; }
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return ok; }
CUresult cuDriverGetVersion(int* version) { return *version = setting("FAKE_VERSION"), ok; }
CUresult cuDeviceGetCount(int* count) { return *count = 1, ok; }
CUresult cuDeviceGet(CUdevice* device, int) { return *device = 0, ok; }
CUresult cuDeviceGetName(char* name, int, CUdevice) { return strcpy(name, "Fake"), ok; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return *context = (CUcontext)8, ok; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = (CUcontext)(contexts ? 8L : 0L), ok; }
CUresult cuCtxPushCurrent(CUcontext) { return ++contexts, ok; }
CUresult cuCtxPopCurrent(CUcontext*) { return --contexts, ok; }
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) { return *status = {}, ok; }
CUresult cuMemAlloc(CUdeviceptr* at, size_t size) { return *at = (CUdeviceptr)malloc(size), ok; }
CUresult cuMemFree(CUdeviceptr at) { return free((void*)at), ok; }
CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t n) { return memcpy((void*)to, from, n), ok; }
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t n) { return memcpy(to, (void*)from, n), ok; }
CUresult cuModuleGetFunction(CUfunction*, CUmodule, const char*) { return non_portable = 0, ok; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = 9, ok;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return *value = 132, ok;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return *value = 227 << 10, ok;
    default: return *value = 0, ok;
  }
}

// A driver refuses code from a later major version, which an image names in plain text.
CUresult cuModuleLoadData(CUmodule*, const void* image) {
  auto section_headers = *(const size_t*)((const char*)image + 40);
  bool from_13 = memmem(image, section_headers, "release 13", 10);
  return setting("FAKE_VERSION") < (from_13 ? 13000 : 12000) ? CUDA_ERROR_INVALID_IMAGE : ok;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute which, int value) {
  if (which == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) non_portable = value;
  return ok;
}

CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction, const CUlaunchConfig* config) {
  int size = config->attrs[0].value.clusterDim.x;
  if (size > 8 && !non_portable) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  return *clusters = setting("FAKE_CLUSTER") / size, ok;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig*, CUfunction, void** arguments, void**) {
  if (!contexts) return CUDA_ERROR_INVALID_CONTEXT;
  return **(int**)arguments[0] = setting("FAKE_WRITES"), ok;
}

CUresult cuGetProcAddress_v2(const char* name, void** function, int, cuuint64_t,
                             CUdriverProcAddressQueryResult*) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW);
  *function = dlsym(self, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(self, name);
  return ok;
}
}
